"""The decoder service, which runs the language model.

`servicer` takes a gRPC stream and hands its request to `engine_loop`, which runs `engine` on a thread. Each
step of the engine is planned by `scheduling` and computed by `execution`.
"""
