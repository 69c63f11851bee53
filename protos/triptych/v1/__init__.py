"""The public gRPC API: its .proto files and their generated stubs."""
