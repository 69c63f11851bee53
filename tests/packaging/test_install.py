"""The package works away from its checkout. Dependencies are borrowed from the environment under test."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import image_files
from support.chat_api import chat, image_part, user
from support.processes import Serve
from support.programs import require_program

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OFFLINE_PIP_FLAGS = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet"]


@pytest.fixture(autouse=True)
def without_pythonpath(monkeypatch):
    """Keeps a developer's PYTHONPATH from adding the real checkout to the installed package."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the files that a build needs."""
    folder = tmp_path / "checkout"
    for name in ("protos", "shared", "services"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def run(*command, cwd):
    return subprocess.check_output(command, cwd=cwd, text=True)


def build_wheel(checkout):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE_PIP_FLAGS, checkout, cwd=checkout.parent)
    [wheel] = checkout.parent.glob("*.whl")
    return wheel


def commit_to_git(checkout):
    """Makes the checkout a git repository, and returns its URL as pip takes it."""
    git = [require_program("git")]
    for setting in ("user.name=test", "user.email=test@localhost", "commit.gpgsign=false"):
        git += ["-c", setting]
    run(*git, "init", cwd=checkout)
    run(*git, "add", ".", cwd=checkout)
    run(*git, "commit", "-m", "Test", cwd=checkout)
    return f"git+{checkout.as_uri()}"


def install(requirement, environment):
    """Installs into a new virtual environment, and returns its site-packages folder."""
    venv.create(environment)
    [site_packages] = environment.glob("lib/*/site-packages")
    # A folder named in a .pth file has its own .pth files ignored, the editable install's among them.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [environment / "bin/python", "-m", "pip"]
    run(*pip, "install", *OFFLINE_PIP_FLAGS, "--ignore-installed", requirement, cwd=environment)
    return site_packages


def installed_files(site_packages):
    """Returns the contents of the package's files and of its entry points, keyed by relative path."""
    paths = [*site_packages.glob("triptych/**/*"), *site_packages.glob("triptych-*/entry_points.txt")]
    contents = {}
    for path in paths:
        if path.is_file() and path.suffix != ".pyc":
            contents[path.relative_to(site_packages)] = path.read_bytes()
    return contents


def test_serve_works_when_installed_from_a_wheel(checkout, tiny_idefics3, tmp_path):
    environment = tmp_path / "environment"
    site_packages = install(build_wheel(checkout), environment)
    shutil.rmtree(checkout)
    package_path = run(
        environment / "bin/python", "-c", "import triptych; print(*triptych.__path__)", cwd=tmp_path
    )
    assert package_path == f"{site_packages}/triptych\n"

    program = environment / "bin/triptych"
    with Serve(tiny_idefics3, "--served-model-name", "model", program=program, cwd=tmp_path) as server:
        completion = chat(server, messages=[user(image_part(image_files.plain("red")))], max_tokens=3)
        assert "playground/main.js" in server.http.get("/").text
        assert server.http.get("/playground/main.js").is_success
    assert completion.usage.completion_tokens == 3


def test_install_from_git_gives_the_same_files_as_the_wheel(checkout, tmp_path):
    from_wheel = installed_files(install(build_wheel(checkout), tmp_path / "wheel"))
    from_git = installed_files(install(commit_to_git(checkout), tmp_path / "git"))
    assert Path("triptych/cli/__main__.py") in from_git
    assert from_git == from_wheel
