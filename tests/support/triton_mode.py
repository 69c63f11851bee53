"""A pytest plugin, so that it comes first: Triton reads its mode on import, and transformers imports it."""

import os

IS_REAL = bool(os.environ.get("TEST_ON_GPU"))
os.environ["TRITON_INTERPRET"] = "0" if IS_REAL else "1"
