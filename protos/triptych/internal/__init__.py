"""The gRPC API between stages. Not public."""
