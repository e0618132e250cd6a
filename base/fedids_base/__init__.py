"""Errors, atomic file writes and seeded random generators, which every other package uses."""
