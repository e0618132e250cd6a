"""Training labels for a site without any, from its baselines and verdicts."""
