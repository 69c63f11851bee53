"""Checks that triptych-client needs only gRPC and protobuf, and that the public protos stay compatible."""

import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest

from support.processes import Serve
from support.programs import require_program

ROOT = Path(__file__).parents[2]
CLIENT_SCRIPT = """
import importlib.util
import sys

from triptych.client import Client

server_modules = ("torch", "triptych.core", "triptych.internal")
print([name for name in server_modules if importlib.util.find_spec(name)])
deltas = list(Client(sys.argv[1]).generate("Hello", max_tokens=3, temperature=0))
print(deltas[-1].usage.completion_tokens)
"""


def make_client_venv(folder):
    """Creates a venv with only triptych-client and its dependencies, and returns its interpreter."""
    venv.create(folder)
    [site_packages] = folder.glob("lib/*/site-packages")
    for name in ("grpcio", "protobuf", "typing_extensions"):
        for file in distribution(name).files:
            link = site_packages / file
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.locate())
    pip_install = [sys.executable, "-m", "pip", "install", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip_install, *offline, "--target", site_packages, ROOT / "protos"], check=True)
    return folder / "bin/python"


def read_project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


@pytest.mark.slow
def test_client_works_without_the_server_package(tmp_path, tiny_llama):
    python = make_client_venv(tmp_path)
    with Serve(tiny_llama) as server:
        command = [python, "-I", "-c", CLIENT_SCRIPT, server.address]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "[]\n3\n"


def test_client_has_the_servers_version_and_dependency_bounds():
    server = read_project(ROOT)
    client = read_project(ROOT / "protos")
    assert client["version"] == server["version"]
    assert set(client["dependencies"]) < set(server["dependencies"])


def test_public_protos_have_no_breaking_changes():
    recorded_protos = Path(__file__).with_name("public_protos.binpb")
    command = [require_program("buf"), "breaking", "--against", recorded_protos]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.stdout + result.stderr == ""
    assert result.returncode == 0
