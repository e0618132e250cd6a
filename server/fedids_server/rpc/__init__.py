"""The gRPC services, their endpoint, and the client that operator commands use."""
