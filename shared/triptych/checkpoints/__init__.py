"""Finds, downloads and reads checkpoints. No code from a checkpoint is ever run."""
