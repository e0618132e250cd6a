"""Threat feeds, read in the formats in which they are published."""
