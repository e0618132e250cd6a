"""Notifications of findings, verdicts and silent sites, from a queue in the store."""
