"""The gateway translates OpenAI's HTTP API to the public gRPC API. It holds no model logic.

A chat request starts in `chat.py`, which translates it to a `GenerateRequest`, and goes on to
`generation.py`, which makes the gRPC call and streams the response.
"""
