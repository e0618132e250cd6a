"""The code that the server and the client share."""
