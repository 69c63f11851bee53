"""The tokenizer's calls to the encoders and decoders, with routing and failover."""
