"""Defences against a faulty or hostile site. Each needs the individual sites' replies."""
