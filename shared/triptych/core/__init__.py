"""Plain Python that every service shares. This package imports neither tensor libraries nor gRPC."""
