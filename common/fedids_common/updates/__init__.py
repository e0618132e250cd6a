"""Model updates, and their clipping and compression."""
