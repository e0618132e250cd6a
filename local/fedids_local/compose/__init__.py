"""A federation under Docker Compose, whose identical replicas do not know their count."""
