"""The encoder service: `server` speaks gRPC, `cache` remembers and `batcher` feeds the tower."""
