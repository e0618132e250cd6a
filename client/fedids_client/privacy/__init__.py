"""Per-flow differential privacy, which the site enforces without trusting the server."""
