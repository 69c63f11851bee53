"""Tests of one `triptych serve` with the real weights of SmolVLM-256M and whisper-base."""
