"""Helpers that run the product as real processes on the loopback interface."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from http.server import ThreadingHTTPServer
from pathlib import Path

import grpc
import httpx
import openai
import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from triptych.client import Client
from triptych.internal.v1.stage_pb2 import GetStatusRequest
from triptych.internal.v1.stage_pb2_grpc import StageServiceStub

TRIPTYCH = str(Path(sys.executable).with_name("triptych"))
"""The path of the `triptych` command in the environment under test."""

_START_TIMEOUT_SECONDS = 300
_STOP_TIMEOUT_SECONDS = 15
_PORTS_PER_GROUP = 4
_ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}
"""glibc otherwise keeps freed memory for each thread, which a test of memory would take for a leak."""

# These ports lie below the range from which the system picks ports for outgoing connections.
_candidate_ports = itertools.count(20_000 + os.getpid() % 50 * 200, _PORTS_PER_GROUP)


def free_port():
    """Returns the first of four consecutive free ports."""
    while True:
        port = next(_candidate_ports)
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            for offset in range(_PORTS_PER_GROUP):
                sockets.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port


def eventually(condition, seconds=30):
    """Polls `condition` until it returns a true value, and returns that value. Fails after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)
    return value


def has_exited(process):
    """Returns whether a psutil process has ended, even if its parent has not yet waited for it."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def suspended(process):
    """Keeps a psutil process stopped (SIGSTOP) for the duration of the block."""
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@contextlib.contextmanager
def fake_hub(handler_class):
    """Serves an HTTP handler on loopback, and yields the variables that make a process use it as the hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_class) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        finally:
            hub.shutdown()


def grpc_health(address, service=""):
    """Returns the name of the status, such as SERVING, that a gRPC health check reports."""
    with grpc.insecure_channel(address) as channel:
        response = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=30)
    return HealthCheckResponse.ServingStatus.Name(response.status)


def run_triptych(*arguments, env=None, cwd=None, stdin=None):
    """Runs the `triptych` command to its end, and returns the completed process with its output as text."""
    command = [TRIPTYCH, *map(str, arguments)]
    variables = os.environ | (env or {})
    return subprocess.run(
        command, env=variables, cwd=cwd, stdin=stdin, capture_output=True, text=True, check=False
    )


class Command(contextlib.AbstractContextManager):
    """A program that runs in the background with its output captured, and is stopped when the block ends."""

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
        """All that the program has written so far to stdout and stderr."""
        return Path(self._log.name).read_text()

    @property
    def is_running(self):
        return self.process.poll() is None

    def wait_for(self, text):
        """Waits until `text` is in the program's output. Fails if the program exits without writing it."""
        eventually(lambda: not self.is_running or text in self.output, _START_TIMEOUT_SECONDS)
        assert text in self.output, self.output
        return self

    def stop(self):
        """Sends SIGINT, and kills the program if it does not exit in time."""
        if not self.is_running:
            return
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(_STOP_TIMEOUT_SECONDS)
        except psutil.TimeoutExpired:
            self.process.kill()

    def __exit__(self, *_):
        self.stop()


class Server:
    """The public ports of a running server, clients for them, and ways to inspect the server's state."""

    def __init__(self):
        self.port = free_port()
        self.grpc_port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.address = self.grpc_address()
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.http = httpx.Client(base_url=self.url, timeout=60)

    def grpc_address(self, model_index=0):
        """Returns the public gRPC address of one of the server's models."""
        return f"127.0.0.1:{self.grpc_port + model_index}"

    def client(self, model_index=0):
        """Returns a new gRPC client for one of the server's models."""
        return Client(self.grpc_address(model_index))

    def stage_addresses(self, stage):
        """Returns the gRPC address of each process that runs `stage`."""
        raise NotImplementedError

    def counters(self, stage):
        """Returns the internal counters of `stage` by name, summed over its processes."""
        totals = Counter()
        for address in self.stage_addresses(stage):
            with grpc.insecure_channel(address) as channel:
                status = StageServiceStub(channel).GetStatus(GetStatusRequest(), timeout=30)
            totals.update(dict(status.counters))
        # A plain dict, so that a misspelled name raises instead of reading as zero.
        return dict(totals)

    def metric_values(self, name, **labels):
        """Returns the value of each sample on /metrics that has this name and at least these labels."""
        values = []
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                if sample.name == name and labels.items() <= sample.labels.items():
                    values.append(sample.value)
        return values

    def metric_total(self, name, **labels):
        return sum(self.metric_values(name, **labels))

    def is_healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def is_idle(self):
        """Returns whether the encoders and decoders hold no request, KV block or embedding."""
        decoder = self.counters("decoder")
        encoder = self.counters("encoder")
        return not (
            decoder["requests"]
            or decoder["used_blocks"]
            or decoder["embedding_tokens"]
            or encoder["items_in_flight"]
        )

    def assert_left_clean(self):
        """Checks that a test has left a shared server idle and healthy, and has caused no traceback."""
        eventually(self.is_idle)
        eventually(self.is_healthy)
        assert "Traceback" not in self.output


class Serve(Server, Command):
    """`triptych serve` on free ports. It starts at once, and entering the block waits until it is ready."""

    def __init__(self, *arguments, **options):
        Server.__init__(self)
        ports = ["--port", self.port, "--grpc-port", self.grpc_port]
        Command.__init__(self, "serve", *arguments, *ports, **options)

    def __enter__(self):
        try:
            return self.wait_for("Ready:")
        except BaseException:
            self.stop()
            raise

    def service_processes(self, *services):
        """Returns the psutil processes that the launcher now runs for the named services."""
        processes = []
        for process in self.process.children():
            with contextlib.suppress(psutil.Error):
                if service_of(process) in services:
                    processes.append(process)
        return processes

    def stage_addresses(self, stage):
        return [f"unix:{socket_path_of(process)}" for process in self.service_processes(stage)]


def service_of(process):
    """Returns the service that a subprocess of the launcher runs, or None if it has not started one."""
    # The command line is `python -P -m triptych.cli SERVICE ...`.
    arguments = process.cmdline()
    return arguments[4] if len(arguments) > 4 else None


def socket_path_of(process):
    """Returns the Unix socket on which a stage that the launcher started listens."""
    [flag] = [argument for argument in process.cmdline() if argument.startswith("--uds=")]
    return Path(flag.removeprefix("--uds="))


class Pods(Server, contextlib.ExitStack):
    """The four services, each started by its own command as in Kubernetes.

    The model is served as `model` and as `alias`. Each keyword argument names a service and lists extra
    flags for it.
    """

    def __init__(self, folder, **flags):
        Server.__init__(self)
        contextlib.ExitStack.__init__(self)
        self._folder = folder
        self._flags = flags
        self.ports = {"tokenizer": self.grpc_port, "encoder": free_port(), "decoder": free_port()}
        self.commands = {}

    @property
    def output(self):
        """All that the services have written so far, one service after another."""
        return "".join(command.output for command in self.commands.values())

    def start(self, *services):
        """Starts the named services without waiting for them."""
        for service in services:
            command = Command(
                service, *self._arguments(service), *self._flags.get(service, ()), env=_ONE_HEAP
            )
            self.commands[service] = self.enter_context(command)

    def start_all(self):
        """Starts all four services and waits until they are healthy."""
        self.start("tokenizer", "encoder", "decoder", "gateway")
        for stage in ("encoder", "decoder", "tokenizer"):
            self.commands[stage].wait_for("serving on")
        eventually(self.is_healthy)
        return self

    def stage_addresses(self, stage):
        return [f"127.0.0.1:{self.ports[stage]}"]

    def channel(self, stage):
        """Returns a new gRPC channel to one stage."""
        [address] = self.stage_addresses(stage)
        return grpc.insecure_channel(address)

    def grpc_health(self, stage, service=""):
        [address] = self.stage_addresses(stage)
        return grpc_health(address, service)

    def rss_bytes(self, *services):
        """Returns the resident memory of the named services together."""
        return sum(self.commands[service].process.memory_info().rss for service in services)

    def _arguments(self, service):
        if service == "gateway":
            return ["--port", self.port, "--tokenizer-address", self.address]
        arguments = [self._folder, "--grpc-port", self.ports[service]]
        if service == "tokenizer":
            arguments += ["--served-model-name", "model", "alias"]
            for stage in ("encoder", "decoder"):
                arguments.append(f"--{stage}-address=127.0.0.1:{self.ports[stage]}")
        return arguments
