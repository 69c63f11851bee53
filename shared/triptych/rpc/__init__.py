"""The one place where services make gRPC servers and channels."""
