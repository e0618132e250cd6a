"""The model registry, and the publication and delivery of models."""
