"""Communication between processes: gRPC settings, credentials, tensors and metrics."""
