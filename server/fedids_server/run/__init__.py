"""A training run: initialization, rounds and evaluation, independent of gRPC."""
