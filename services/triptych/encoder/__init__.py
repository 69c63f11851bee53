"""The encoder service, which turns preprocessed images and audio into embeddings.

`servicer` takes the gRPC calls, `cache` answers those that it can, and `batcher` runs the rest on a tower.
"""
