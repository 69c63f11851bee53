"""Finds the external programs that some tests need."""

import shutil
from pathlib import Path

import pytest


def require_program(name):
    """Returns the path of a program, or skips the calling test if the program is not installed."""
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"{name} is not installed")
    return path


def require_clients():
    """Returns the environment of tests/clients-requirements.txt, or skips the calling test without it."""
    folder = Path(__file__).parents[2] / ".venv" / "clients"
    if not (folder / ".installed").exists():
        pytest.skip("the clients are not installed; `make test-all` installs them")
    return folder
