"""Runs a scheduled step through the model and samples its tokens. Start at `model_runner.py`."""
