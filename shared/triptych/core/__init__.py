"""Plain Python shared by every service: no tensors, no gRPC."""
