"""The package works away from its checkout. Dependencies are borrowed from the environment under test."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import pictures
from support.processes import Serve, image_part, user
from support.programs import require_program

ROOT = Path(__file__).parents[2]
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation", "--quiet"


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serve_works_when_installed(source, tmp_path, tiny_idefics3):
    checkout, environment = tmp_path / "checkout", tmp_path / "environment"
    for name in ("protos", "shared", "services"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, checkout, cwd=tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    else:
        git = (
            require_program("git"),
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
            "-c",
            "commit.gpgsign=false",
        )
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *arguments, cwd=checkout)
        requirement = f"git+{checkout.as_uri()}"

    venv.create(environment)
    # A folder named in a .pth file has its own .pth files ignored, the editable install's among them.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = environment / "bin/python"
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)
    shutil.rmtree(checkout)
    assert (
        run(python, "-c", "import triptych; print(*triptych.__path__)", cwd=tmp_path)
        == f"{packages}/triptych\n"
    )

    with Serve(
        tiny_idefics3, "--served-model-name", "tiny", program=environment / "bin/triptych", cwd=tmp_path
    ) as server:
        messages = [user(image_part(pictures.plain("red")))]
        answer = server.openai.chat.completions.create(
            model="tiny", messages=messages, max_tokens=3, temperature=0
        )
        assert answer.usage.completion_tokens == 3
