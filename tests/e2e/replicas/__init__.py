"""Tests of one `triptych serve` with two encoders and two decoders."""
