"""A trained model: its file, inference and metrics. Nothing in this package imports torch."""
