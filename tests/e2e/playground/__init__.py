"""The page at `/` in headless Chromium, against what `make serve` serves."""
