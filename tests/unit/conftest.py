"""Fixtures that run the command line, and a mock hub."""

import shutil
import socket

import pytest
from click.testing import CliRunner
from huggingface_hub import constants, hf_api

from support.hub import MockHub
from support.processes import fake_hub
from triptych.cli import launcher, service_runner
from triptych.cli.main import main


@pytest.fixture
def parse(monkeypatch):
    """Runs a command line without starting anything. Returns each model's settings, or the error output."""
    calls = []
    monkeypatch.setattr(launcher, "launch", lambda _server, models: calls.append(models))
    monkeypatch.setattr(service_runner, "run_service", lambda _service, settings: calls.append([settings]))
    monkeypatch.setattr("triptych.cli.main.start_logging", lambda *_: None)

    def run(*arguments, env=None):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], env=env)
        return result.output if result.exit_code else calls.pop()

    return run


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "config.yaml"


@pytest.fixture
def closed_address():
    """A loopback `HOST:PORT` that refuses connections, held so that nothing else can listen on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def use_endpoint(monkeypatch, tmp_path):
    """Gives the hub client an empty cache. Returns a function that sets its URL, or None for offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def use(url):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", url is None)
        if url:
            template = url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(constants, "ENDPOINT", url)
            monkeypatch.setattr(hf_api.api, "endpoint", url)

    use(None)
    return use


@pytest.fixture
def hub(tiny_idefics3, tmp_path, use_endpoint):
    """A mock hub with a copy of a tiny checkpoint, which this process's hub client uses."""
    mock = MockHub(shutil.copytree(tiny_idefics3, tmp_path / "repository"))
    with fake_hub(mock.handler_class()) as variables:
        use_endpoint(variables["HF_ENDPOINT"])
        yield mock
