"""Embedders and rerankers behind real servers, and the commands that send many requests."""
