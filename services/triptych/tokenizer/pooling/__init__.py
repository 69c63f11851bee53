"""Turns the inputs of embedders and rerankers into tokens or items, and runs those on the other stages."""
