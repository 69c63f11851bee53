"""triptych-client works with nothing but gRPC and protobuf, and the public protos stay compatible."""

import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from support.processes import Serve
from support.programs import require_program

ROOT = Path(__file__).parents[2]
PROGRAM = """
import importlib.util, sys
from triptych.client import Client
print([name for name in ("torch", "triptych.core", "triptych.internal") if importlib.util.find_spec(name)])
print(list(Client(sys.argv[1]).generate("Hello", max_tokens=3, temperature=0))[-1].usage.completion_tokens)
"""


def test_the_client_works_alone(tmp_path, tiny_llama):
    venv.create(tmp_path)
    [packages] = tmp_path.glob("lib/*/site-packages")
    for name in ("grpcio", "protobuf", "typing_extensions"):
        for file in distribution(name).files:
            (packages / file).parent.mkdir(parents=True, exist_ok=True)
            (packages / file).symlink_to(file.locate())
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--quiet"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", packages, ROOT / "protos"], check=True
    )
    with Serve(tiny_llama) as server:
        command = [tmp_path / "bin/python", "-I", "-c", PROGRAM, server.address]
        assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n3\n"


def test_the_client_has_the_servers_version_and_floors():
    whole, client = (
        tomllib.loads((ROOT / each / "pyproject.toml").read_text())["project"] for each in (".", "protos")
    )
    assert client["version"] == whole["version"]
    assert set(client["dependencies"]) < set(whole["dependencies"])


def test_the_public_protos_break_nothing_that_was_recorded():
    command = [
        require_program("buf"),
        "breaking",
        "--against",
        Path(__file__).with_name("public_protos.binpb"),
    ]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout + run.stderr) == (0, "")
