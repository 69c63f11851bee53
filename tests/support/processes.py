"""The product as real processes on loopback."""

import base64
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from triptych.client import Client
from triptych.internal.v1.stage_pb2 import GetStatusRequest
from triptych.internal.v1.stage_pb2_grpc import StageServiceStub

TRIPTYCH = str(Path(sys.executable).with_name("triptych"))
START_SECONDS = 300
# Below the range from which the system picks ports for outgoing connections.
_ports = itertools.count(20_000 + os.getpid() % 50 * 200, 4)


def free_port():
    """The three after it are free too."""
    for port in _ports:
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for offset in range(4):
                sockets.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port
    raise AssertionError


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return value


def samples(exposition, name):
    families = text_string_to_metric_families(exposition)
    return [sample for family in families for sample in family.samples if sample.name == name]


def image_part(data, detail="low"):
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


class Command(contextlib.AbstractContextManager):
    def __init__(self, *arguments, program=TRIPTYCH, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(
            [program, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_for(self, text):
        eventually(lambda: self.process.poll() is not None or text in self.output, START_SECONDS)
        assert text in self.output, self.output
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
            try:
                self.process.wait(15)
            except psutil.TimeoutExpired:
                self.process.kill()


class _Front:
    def __init__(self):
        self.port, self.grpc_port = free_port(), free_port()
        self.url, self.address = f"http://127.0.0.1:{self.port}", f"127.0.0.1:{self.grpc_port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.http = httpx.Client(base_url=self.url, timeout=60)

    def client(self, model_index=0):
        return Client(f"127.0.0.1:{self.grpc_port + model_index}")

    def is_healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False


class Serve(_Front, Command):
    """`triptych serve`."""

    def __init__(self, *arguments, **options):
        _Front.__init__(self)
        Command.__init__(
            self, "serve", *arguments, "--port", self.port, "--grpc-port", self.grpc_port, **options
        )

    def children(self, *services):
        found = []
        for child in self.process.children():
            with contextlib.suppress(psutil.Error):
                found += [child] if set(child.cmdline()[4:5]) & set(services) else []
        return found

    def __enter__(self):
        try:
            return self.wait_for("Ready:")
        except BaseException:
            self.__exit__()
            raise


class Pods(_Front, contextlib.ExitStack):
    """The four services, each started by its own command, with the model named `model`."""

    def __init__(self, folder, **flags):
        _Front.__init__(self)
        contextlib.ExitStack.__init__(self)
        self._folder, self._flags = folder, flags
        self.ports = {"tokenizer": self.grpc_port, "encoder": free_port(), "decoder": free_port()}
        self.commands = {}

    def start(self, *services):
        for service in services:
            if service == "gateway":
                arguments = ["--port", self.port, "--tokenizer-address", self.address]
            else:
                arguments = [self._folder, "--grpc-port", self.ports[service]]
            if service == "tokenizer":
                arguments += ["--served-model-name", "model", "alias"]
                arguments += [
                    f"--{peer}-address=127.0.0.1:{self.ports[peer]}" for peer in ("encoder", "decoder")
                ]
            self.commands[service] = self.enter_context(
                Command(service, *arguments, *self._flags.get(service, ()))
            )

    def start_all(self):
        self.start("tokenizer", "encoder", "decoder", "gateway")
        for service in ("encoder", "decoder", "tokenizer"):
            self.commands[service].wait_for("serving on")
        eventually(self.is_healthy)
        return self

    def channel(self, service):
        return grpc.insecure_channel(f"127.0.0.1:{self.ports[service]}")

    def counters(self, service):
        with self.channel(service) as channel:
            return dict(StageServiceStub(channel).GetStatus(GetStatusRequest(), timeout=30).counters)

    def is_idle(self):
        decoder, encoder = self.counters("decoder"), self.counters("encoder")
        return not (
            decoder["requests"]
            or decoder["used_blocks"]
            or decoder["embedding_tokens"]
            or encoder["items_in_flight"]
        )
