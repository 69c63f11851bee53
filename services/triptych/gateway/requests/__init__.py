"""The bodies that clients send, each with its translation to the gRPC request."""
