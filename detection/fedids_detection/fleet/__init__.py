"""The server's replica of the sites' cases, and the verdicts that it sends back to them."""
