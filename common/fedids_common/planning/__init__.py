"""Building a plan: presets, plug-in settings, validation and the sites' surveys."""
