"""However and whenever `triptych serve` is stopped, it leaves no process or file behind."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from support.chat_api import chat, join_deltas_by_choice
from support.models import SMOLLM, folder_of
from support.processes import Serve, eventually, fake_hub, has_exited, socket_path_of

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def starting(*arguments, **options):
    """Yields a `triptych serve` without waiting for it to be ready."""
    server = Serve(*arguments, **options)
    try:
        yield server
    finally:
        server.stop()


@pytest.fixture
def read_only_checkpoint(tiny_idefics3, tmp_path):
    folder = shutil.copytree(tiny_idefics3, tmp_path / "read only")
    for path in [*folder.iterdir(), folder]:
        path.chmod(0o555)
    yield folder
    folder.chmod(0o755)


def test_read_only_folder_needs_no_network_and_ctrl_c_leaves_nothing(read_only_checkpoint, tmp_path):
    files_before = sorted(read_only_checkpoint.iterdir())
    # A short name, since the launcher puts its sockets elsewhere if their paths would be too long.
    temp_dir = tmp_path / "t"
    temp_dir.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as hub:
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "TMPDIR": str(temp_dir)}
        with Serve(read_only_checkpoint, env=variables) as server:
            assert chat(server, model=str(read_only_checkpoint), max_tokens=2).choices
            processes = server.process.children()
            os.killpg(server.process.pid, signal.SIGINT)
            assert server.process.wait(30) == 0
        # Nothing has connected to the hub.
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()

    assert "compiling" not in server.output
    assert server.output.endswith("serve: stopping\n")
    assert len(processes) == 4
    assert all(map(has_exited, processes))
    assert sorted(read_only_checkpoint.iterdir()) == files_before
    assert list(temp_dir.glob("triptych-*")) == []


def test_cached_model_starts_offline_and_services_exit_when_the_launcher_is_killed():
    folder_of(SMOLLM)
    with Serve(SMOLLM, env={"HF_HUB_OFFLINE": "1"}) as server:
        processes = server.process.children()
        stages = server.service_processes("tokenizer", "decoder")
        [socket_dir] = {socket_path_of(stage).parent for stage in stages}
        server.process.kill()
    assert len(processes) == 3
    eventually(lambda: all(map(has_exited, processes)))
    assert not socket_dir.exists()


def test_sigterm_lets_a_stream_finish_and_leaves_nothing(tiny_idefics3):
    request = {"n": 2, "temperature": 1, "seed": 1, "max_tokens": 1500, "extra_body": {"ignore_eos": True}}
    with Serve(tiny_idefics3, "--served-model-name", "model") as server:
        expected = join_deltas_by_choice(chat(server, stream=True, **request))
        processes = server.process.children()
        chunks = chat(server, stream=True, **request)
        assert join_deltas_by_choice(chunks, interrupt=server.process.terminate) == expected
        assert server.process.wait(30) == 0
    assert not any(process.is_running() for process in processes)


def test_ctrl_c_during_startup_leaves_nothing(tiny_llama):
    with starting(tiny_llama) as server:
        eventually(lambda: len(server.process.children()) == 3)
        processes = server.process.children()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "was killed" not in server.output
        eventually(lambda: all(map(has_exited, processes)))


def test_service_killed_during_startup_ends_the_launcher_and_leaves_nothing(tiny_llama):
    with starting(tiny_llama) as server:
        eventually(lambda: len(server.process.children()) == 3)
        processes = server.process.children()
        processes[0].kill()
        assert server.process.wait(30) == 1
        assert "was killed" in server.output
        eventually(lambda: all(map(has_exited, processes)))


def stalling_hub_handler(checkpoint, release):
    """Returns a hub that serves a checkpoint's config and headers, and stalls its weights until `release`."""
    commit = "c" * 40
    config = (checkpoint / "config.json").read_bytes()
    weights = (checkpoint / "model.safetensors").read_bytes()
    file_listing = [{"type": "file", "path": "config.json", "size": len(config), "oid": "a" * 40}]
    model_info = {"id": "someone/model", "sha": commit, "siblings": [{"rfilename": "config.json"}]}

    class StallingHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_weights = self.path.endswith(".safetensors")
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", "weights" if is_weights else "config")
            self.send_header("Content-Length", str(10**9 if is_weights else len(self.body())))
            self.end_headers()

        def do_GET(self):
            byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if byte_range:
                first, last = map(int, byte_range.groups())
                self.send_response(206)
                self.end_headers()
                self.wfile.write(weights[first : last + 1])
                return
            self.do_HEAD()
            self.wfile.write(self.body())
            if self.path.endswith(".safetensors"):
                release.wait(120)

        def body(self):
            if "/api/" not in self.path:
                return config
            return json.dumps(file_listing if "/tree/" in self.path else model_info).encode()

    return StallingHub


def test_download_shows_progress_and_ctrl_c_ends_it(tiny_llama, tmp_path):
    release = threading.Event()
    with fake_hub(stalling_hub_handler(tiny_llama, release)) as hub_variables:
        # TQDM_POSITION=-1 makes the hub client show progress bars without a terminal.
        variables = hub_variables | {"TQDM_POSITION": "-1"}
        with starting("someone/model", "--download-dir", tmp_path, env=variables) as server:
            try:
                server.wait_for("/1.00G")
                assert list(tmp_path.glob("models--someone--model/snapshots/*/config.json"))
                server.process.send_signal(signal.SIGINT)
                assert server.process.wait(10) == 0
            finally:
                release.set()
