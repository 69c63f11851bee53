"""`triptych serve` on a device gives the answers of the reference kernels, through HTTP.

The case for a CPU keeps the test itself working. Only the dependencies need to be installed.
"""

import base64
import contextlib
import importlib.util
import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import image_files
from support.triton_mode import IS_REAL_GPU

pytestmark = pytest.mark.slow

_SERVER_MODULES = [
    *("av", "click", "fastapi", "grpc", "grpc_health", "grpc_reflection", "grpc_status", "httpx", "httpx2"),
    *("llguidance", "multipart", "opentelemetry", "pillow_heif", "prometheus_client", "psutil", "pypdfium2"),
    *("soundfile", "soxr", "uvicorn", "uvloop", "websockets"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(folder, log_path, *flags):
    """Yields a function that posts JSON to the chat route."""
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "triptych.cli",
        "serve",
        folder,
        f"--port={port}",
        f"--grpc-port={free_port()}",
    ]
    command += ["--dtype=float32", "--max-model-len=512", "--max-num-seqs=4", "--kv-cache-memory-bytes=16MiB"]

    def post(body):
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)

    with log_path.open("w") as log, subprocess.Popen([*command, *flags], stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 240
            while "Ready:" not in log_path.read_text():
                assert server.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


def answers(post):
    """Sends a text, pictures and a constrained request at once."""
    contents = [[{"type": "text", "text": "Hello"}]]
    for seed in range(2):
        url = "data:;base64," + base64.b64encode(image_files.noise(seed)).decode()
        contents.append([{"type": "image_url", "image_url": {"url": url}}, *contents[0]])
    options = {"temperature": 0, "max_tokens": 8}
    bodies = [{"messages": [{"role": "user", "content": content}], **options} for content in contents]
    bodies.append(bodies[0] | {"structured_outputs": {"regex": "[ab]{4}"}})
    with ThreadPoolExecutor(len(bodies)) as pool:
        return [(each["choices"], each["usage"]["completion_tokens"]) for each in pool.map(post, bodies)]


@pytest.mark.parametrize(
    ("device", "num_ranks"),
    [("cpu", 2), *(pytest.param("cuda", num_ranks, marks=pytest.mark.gpu) for num_ranks in (1, 2))],
)
def test_a_server_gives_the_references_answers(folders, tmp_path, device, num_ranks):
    if device == "cuda" and not (IS_REAL_GPU and torch.cuda.device_count() >= num_ranks):
        pytest.skip(f"needs {num_ranks} of the GPUs: make test-gpu")
    if missing := [name for name in _SERVER_MODULES if not importlib.util.find_spec(name)]:
        pytest.skip(f"the servers need {', '.join(missing)}")
    with serving(folders["qwen2_5"], tmp_path / "reference.log", "--kernels=reference") as post:
        expected = answers(post)
    flags = [f"--device={device}", f"--tensor-parallel-size={num_ranks}", "--gpu-memory-utilization=0.4"]
    with serving(folders["qwen2_5"], tmp_path / "server.log", *flags) as post:
        assert answers(post) == expected
    assert f"kernels: {device}" in (tmp_path / "server.log").read_text()
