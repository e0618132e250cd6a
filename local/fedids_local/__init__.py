"""Federations on one machine: partitioning, client launchers and Docker Compose."""
