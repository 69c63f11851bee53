"""Starting and stopping."""

import json
import os
import re
import shutil
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from support.models import SMOLLM, edit_json, folder_of
from support.processes import Command, Serve, eventually, free_port, user


def failure(*arguments, **options):
    """The one message with which a start fails."""
    ports = ["--port", free_port()] if arguments[0] == "serve" else []
    with Command(arguments[0], *ports, "--grpc-port", free_port(), *arguments[1:], **options) as command:
        assert command.process.wait(300) == 1
        assert "Traceback" not in command.output
        [message] = re.findall(r"^error: .*\n(?:  .*\n)*", command.output, re.MULTILINE)
        assert command.output.endswith(message)
        return message.rstrip()


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def test_a_wrong_name_asks_the_hub_that_the_variables_name():
    tokens = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_TOKEN": "secret",
            "HF_HUB_OFFLINE": "0",
        }
        message = failure("serve", "someone/nothing", env=variables)
        hub.shutdown()
    assert "cannot load someone/nothing: no such folder or hub model" in message
    assert "Bearer secret" in tokens


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        ("someone/nothing", "HF_HUB_OFFLINE"),
        ("./nowhere", "there is no folder"),
        ("a/b/c", "neither a folder nor"),
        ("/", "no config.json"),
    ],
)
def test_a_model_that_cannot_be_found(model, problem):
    assert problem in failure("serve", model, env={"HF_HUB_OFFLINE": "1"})


@pytest.mark.parametrize(
    ("command", "flag"), [("serve", "--port"), ("serve", "--grpc-port"), ("decoder", "--grpc-port")]
)
def test_a_busy_port(tiny_llama, command, flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert failure(command, tiny_llama, flag, port).endswith(
            f"port {port} is in use on 127.0.0.1; free it, or choose another with {flag}"
        )


@pytest.mark.parametrize("command", ["serve", "decoder"])
def test_too_little_memory(tiny_llama, command):
    message = failure(command, tiny_llama, "--kv-cache-memory-bytes", "100TiB")
    assert "not enough memory" in message
    assert "102400 GiB for --kv-cache-memory-bytes" in message


def test_a_childs_failure_is_the_launchers_one_message(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "copy")
    edit_json(folder / "config.json", intermediate_size=81)
    assert "gate_proj.weight" in failure("serve", folder)


def test_a_read_only_folder_needs_no_network_and_ctrl_c_leaves_nothing(tiny_idefics3, tmp_path):
    folder = shutil.copytree(tiny_idefics3, tmp_path / "read only")
    for path in [*folder.iterdir(), folder]:
        path.chmod(0o555)
    before = sorted(folder.iterdir())
    (temporary := tmp_path / "t").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as hub:
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "TMPDIR": str(temporary)}
        with Serve(folder, env=variables) as server:
            assert server.openai.chat.completions.create(
                model=str(folder), messages=[user("Hi")], max_tokens=2
            ).choices
            children = server.process.children()
            os.killpg(server.process.pid, signal.SIGINT)
            assert server.process.wait(30) == 0
            assert "compiling" not in server.output
            assert server.output.endswith("serve: stopping\n")
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert len(children) == 4
    assert all_gone(children)
    assert (sorted(folder.iterdir()), list(temporary.glob("triptych-*"))) == (before, [])
    folder.chmod(0o755)


def test_a_cached_model_starts_offline_and_its_children_exit_when_the_launcher_is_killed():
    folder_of(SMOLLM)
    with Serve(SMOLLM, env={"HF_HUB_OFFLINE": "1"}) as server:
        children = server.process.children()
        [sockets] = {
            Path(word[6:]).parent for each in children for word in each.cmdline() if word.startswith("--uds=")
        }
        server.process.kill()
    assert len(children) == 3
    eventually(lambda: all_gone(children))
    assert not sockets.exists()


@pytest.mark.parametrize("victim", ["launcher", "child"])
def test_an_end_during_the_start_leaves_nothing(tiny_llama, victim):
    server = Serve(tiny_llama)
    try:
        eventually(lambda: len(server.process.children()) == 3)
        children = server.process.children()
        if victim == "launcher":
            server.process.send_signal(signal.SIGINT)
        else:
            children[0].kill()
        assert server.process.wait(30) == (victim == "child")
        assert ("was killed" in server.output) == (victim == "child")
        eventually(lambda: all_gone(children))
    finally:
        server.__exit__()


def test_a_download_shows_progress_and_ctrl_c_ends_it(tiny_llama, tmp_path):
    commit, config, done = "c" * 40, (tiny_llama / "config.json").read_bytes(), threading.Event()
    listing = [{"type": "file", "path": "config.json", "size": len(config), "oid": "a" * 40}]

    class StallingHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            info = {"id": "someone/model", "sha": commit, "siblings": [{"rfilename": "config.json"}]}
            body = (
                json.dumps(listing if "/tree/" in self.path else info).encode()
                if "/api/" in self.path
                else config
            )
            weights = self.path.endswith(".safetensors")
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", "weights" if weights else "config")
            self.send_header("Content-Length", str(10**9 if weights else len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.send_response(206)
                self.end_headers()
                self.wfile.write(
                    (tiny_llama / "model.safetensors").read_bytes()[int(asked[1]) : int(asked[2]) + 1]
                )
                return
            self.wfile.write(self.do_HEAD())
            if self.path.endswith(".safetensors"):
                done.wait(120)

    with ThreadingHTTPServer(("127.0.0.1", 0), StallingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_OFFLINE": "0",
        }
        server = Serve("someone/model", "--download-dir", tmp_path, env=variables | {"TQDM_POSITION": "-1"})
        try:
            server.wait_for("/1.00G")
            assert list(tmp_path.glob("models--someone--model/snapshots/*/config.json"))
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(10) == 0
        finally:
            done.set()
            hub.shutdown()
            server.__exit__()
