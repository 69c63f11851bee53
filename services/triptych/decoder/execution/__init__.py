"""Computes a planned step and chooses its tokens."""
