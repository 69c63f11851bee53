"""Finds the external programs that some tests need."""

import shutil

import pytest


def require_program(name):
    """Returns the path of a program, or skips the calling test if the program is not installed."""
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"{name} is not installed")
    return path
