"""The cases and sensor health that sites forward, and the verdicts that return to them."""
