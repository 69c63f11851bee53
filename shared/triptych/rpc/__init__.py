"""The gRPC servers, channels and wire formats that the services have in common."""
