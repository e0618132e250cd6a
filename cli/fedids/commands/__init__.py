"""The commands. Each imports its implementation when called, so that `--help` stays fast."""
