"""The gateway: OpenAI's HTTP API, translated to the public gRPC one. It holds no model logic."""
