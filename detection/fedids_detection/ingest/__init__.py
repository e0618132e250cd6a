"""Runners that feed a sensor from finished or live logs."""
