"""A start that fails says why in one message, with no traceback."""

import re
import shutil
import socket
from http.server import BaseHTTPRequestHandler

import pytest

from support.models import edit_json
from support.processes import Command, fake_hub, free_port


def startup_error(command_name, *arguments, env=None):
    """Runs a command that must fail to start, and returns its one error message."""
    ports = ["--grpc-port", free_port()]
    if command_name == "serve":
        ports += ["--port", free_port()]
    with Command(command_name, *ports, *arguments, env=env) as command:
        assert command.process.wait(300) == 1
    assert "Traceback" not in command.output
    [message] = re.findall(r"^error: .*\n(?:  .*\n)*", command.output, re.MULTILINE)
    assert command.output.endswith(message)
    return message.rstrip()


def test_unknown_model_is_looked_up_with_hf_endpoint_and_hf_token():
    authorizations = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            authorizations.append(self.headers["Authorization"])
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with fake_hub(EmptyHub) as hub_variables:
        message = startup_error("serve", "someone/nothing", env=hub_variables | {"HF_TOKEN": "secret"})
    assert "cannot load someone/nothing: no such folder or hub model" in message
    assert "Bearer secret" in authorizations


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        ("someone/nothing", "HF_HUB_OFFLINE"),
        ("./nowhere", "there is no folder"),
        ("a/b/c", "neither a folder nor"),
        ("/", "no config.json"),
    ],
)
def test_model_not_found(model, problem):
    assert problem in startup_error("serve", model, env={"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize(
    ("command_name", "flag"),
    [
        ("serve", "--port"),
        ("serve", "--grpc-port"),
        pytest.param("decoder", "--grpc-port", marks=pytest.mark.slow),
    ],
)
def test_port_in_use(tiny_llama, command_name, flag):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        message = startup_error(command_name, tiny_llama, flag, port)
    assert message.endswith(f"port {port} is in use on 127.0.0.1; free it, or choose another with {flag}")


@pytest.mark.parametrize("command_name", ["serve", pytest.param("decoder", marks=pytest.mark.slow)])
def test_not_enough_memory(tiny_llama, command_name):
    message = startup_error(command_name, tiny_llama, "--kv-cache-memory-bytes", "100TiB")
    assert "not enough memory" in message
    assert "102400 GiB for --kv-cache-memory-bytes" in message


@pytest.mark.slow
def test_launcher_reports_the_error_of_a_stage_that_fails_to_load(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "copy")
    edit_json(folder / "config.json", intermediate_size=81)
    assert "gate_proj.weight" in startup_error("serve", folder)
