"""Finds the external programs that some tests need."""

import shutil
import subprocess
import sys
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


def run_example(name, *arguments):
    """Runs a program of examples/, and returns what it prints."""
    path = Path(__file__).parents[2] / "examples" / name
    return subprocess.check_output([sys.executable, path, *arguments], text=True)
