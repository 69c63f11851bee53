"""The decoder service: `server` speaks gRPC, `engine` loops, `scheduling` plans and `execution` computes."""
