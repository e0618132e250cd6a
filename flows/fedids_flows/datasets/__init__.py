"""Example data: downloads of public captures, and synthetic flows."""
