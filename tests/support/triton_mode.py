"""Selects Triton's interpreter unless the tests run on a real GPU.

This is a pytest plugin so that it loads first: Triton reads its mode on import, and transformers imports it.
"""

import os

IS_REAL_GPU = bool(os.environ.get("TEST_ON_GPU"))
os.environ["TRITON_INTERPRET"] = "0" if IS_REAL_GPU else "1"
