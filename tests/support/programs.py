import shutil

import pytest


def require_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")
