"""OpenAI's Responses API and Anthropic's Messages API, which translate to the same gRPC call as chat does.

Each has a module for its request and one for its route. `conversation` and `blocks` are what they share.
"""
