"""Calls to the encoders and decoders: which replica, and what to do when it is lost."""
