"""Tests of one `triptych serve` with API keys, TLS, small limits, a root path and a chat template file."""
