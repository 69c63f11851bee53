"""Runs the rows of `costly_inputs` against `triptych serve`, and measures what they do to other users."""

import contextlib
import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import httpx

from support import image_files
from support.chat_api import image_part, user
from support.costly_inputs import Deployment
from support.processes import Serve, grpc_health, run_triptych, service_of, socket_path_of
from triptych.core.settings import Settings
from triptych.core.sizes import format_size, parse_size

MAX_HEALTH_SECONDS = 1
MAX_STOP_SECONDS = 5
"""How long work may go on after a hang-up: one picture's decoding or one layer's pass is not interrupted."""

_DEFAULT_MAX_REQUEST_BYTES = Settings().max_request_bytes
_TIMEOUT_SECONDS = 120
_PROBE_INTERVAL_SECONDS = 0.05
_QUIET_SECONDS = 0.2
_QUIET_CORES = 0.15
"""A server that uses less than this for `_QUIET_SECONDS`, and holds no request, has stopped working."""
_PLAN_LINE = re.compile(r"^ +(gateway|tokenizer|encoder|decoder|at its peak)[^:,]*: ([\d.]+ \w+)")


@dataclass
class Result:
    """The worst that was seen while one row ran, and until its work had stopped."""

    outcomes: list
    """For each call: None if it was answered or hung up on, and otherwise the server's refusal."""
    health_seconds: float
    """The slowest answer of `/health` or of a tokenizer's gRPC health check."""
    picture_seconds: float
    stop_seconds: float
    peak_bytes: dict
    """The peak resident memory of each process, by (model, service)."""


class Harness:
    """Measures rows on a running server of a vision model and a speech model.

    With `discounts_other_load`, a wait counts only as far as the server spent CPU time during it. A busy
    machine then lengthens no time, while work that holds up a probe still does.
    """

    def __init__(self, server, deployment, planned_bytes, *, hang_up_seconds, discounts_other_load):
        self.planned_bytes = planned_bytes
        self._server = server
        self._deployment = deployment
        self._hang_up_seconds = hang_up_seconds
        self._discounts_other_load = discounts_other_load
        self._http = httpx.Client(base_url=server.url, timeout=_TIMEOUT_SECONDS)
        self._seeds = itertools.count()
        [gateway] = server.service_processes("gateway")
        self._processes = {("", "gateway"): gateway}
        for process in server.service_processes("tokenizer", "encoder", "decoder"):
            # A stage's socket is named after its model's index and its service.
            model_index, _, _ = socket_path_of(process).name.partition("-")
            self._processes[deployment.models[int(model_index)], service_of(process)] = process
        _, *times = (self._timed(self._send_picture, []) for _ in range(4))
        self.picture_alone_seconds = sorted(times)[1]

    @property
    def max_picture_seconds(self):
        return 3 * self.picture_alone_seconds + 2

    def measure(self, row):
        """Sends a row's calls at once beside the probes, hangs up if the row says so, and awaits quiet."""
        calls = row.build(self._deployment)
        for process in self._processes.values():
            _reset_peak_bytes(process)
        has_ended = threading.Event()
        is_quiet = threading.Event()
        with ThreadPoolExecutor(len(calls) + 4) as pool, contextlib.ExitStack() as cleanup:
            cleanup.callback(is_quiet.set)
            health = [pool.submit(self._worst, *probe, is_quiet) for probe in self._health_probes()]
            with contextlib.ExitStack() as sending:
                sending.callback(has_ended.set)
                for call in calls:
                    sending.callback(call.hang_up)
                picture = pool.submit(self._worst, self._send_picture, self._processes.values(), has_ended)
                futures = [pool.submit(call.run, self._server) for call in calls]
                wait(futures, self._hang_up_seconds if row.hangs_up else _TIMEOUT_SECONDS)
                unanswered = None if row.hangs_up else "there was no answer in time"
                outcomes = [future.result() if future.done() else unanswered for future in futures]
            wait([picture])
            stop_seconds = self._timed(self._wait_until_quiet, self._processes.values())
        return Result(
            outcomes=outcomes,
            health_seconds=max(future.result() for future in health),
            picture_seconds=picture.result(),
            stop_seconds=stop_seconds,
            peak_bytes={key: peak_rss_bytes(process) for key, process in self._processes.items()},
        )

    def misses(self, row, result):
        """Returns a sentence for each target that a row's result misses."""
        misses = []
        for outcome in set(result.outcomes):
            if not re.search(row.refusal or "^$", outcome or ""):
                misses.append(
                    f"the outcome was {outcome or 'success'!r:.300}, not {row.refusal or 'success'!r}"
                )
        for what, seconds, limit in [
            ("a health check", result.health_seconds, MAX_HEALTH_SECONDS),
            ("a small picture", result.picture_seconds, self.max_picture_seconds),
            ("stopping the work", result.stop_seconds, MAX_STOP_SECONDS),
        ]:
            if seconds > limit:
                misses.append(f"{what} took {seconds:.2f} s, over {limit:.2f} s")
        for (model, service), num_bytes in result.peak_bytes.items():
            planned = self.planned_bytes[model, service]
            if num_bytes > planned:
                misses.append(
                    f"the {service} {model} took {format_size(num_bytes)}, over {format_size(planned)}"
                )
        return misses

    def _health_probes(self):
        """Yields each health check, with the process whose event loop answers it."""
        yield (lambda: self._http.get("/health").raise_for_status()), [self._processes["", "gateway"]]
        for index, model in enumerate(self._deployment.models):
            address = self._server.grpc_address(index)
            yield (lambda address=address: grpc_health(address)), [self._processes[model, "tokenizer"]]

    def _send_picture(self):
        """Asks about a picture that no cache has."""
        messages = [user(image_part(image_files.noise(next(self._seeds))), "What is this?")]
        body = {"model": self._deployment.vision_model, "messages": messages, "max_tokens": 1}
        self._http.post("/v1/chat/completions", json=body).raise_for_status()

    def _worst(self, probe, processes, stop):
        """Repeats a probe until `stop` is set, and returns its longest time."""
        worst = self._timed(probe, processes)
        while not stop.wait(_PROBE_INTERVAL_SECONDS):
            worst = max(worst, self._timed(probe, processes))
        return worst

    def _timed(self, function, processes):
        start_cpu_seconds = _cpu_seconds(processes)
        start = time.monotonic()
        function()
        seconds = time.monotonic() - start
        if self._discounts_other_load and processes:
            return min(seconds, _cpu_seconds(processes) - start_cpu_seconds)
        return seconds

    def _wait_until_quiet(self):
        processes = [process for (_, service), process in self._processes.items() if service != "gateway"]
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            start_cpu_seconds = _cpu_seconds(processes)
            time.sleep(_QUIET_SECONDS)
            is_resting = _cpu_seconds(processes) - start_cpu_seconds < _QUIET_CORES * _QUIET_SECONDS
            if is_resting and not self._server.metric_total("triptych_requests_in_flight"):
                return
        raise TimeoutError("the server never stopped working")


@contextlib.contextmanager
def serving(vision_model, speech_model, flags=(), max_request_bytes=_DEFAULT_MAX_REQUEST_BYTES, **options):
    """Starts `triptych serve` for the two models, and yields the server and its `Harness`."""
    models = (str(vision_model), str(speech_model))
    flags = [*flags, f"--max-request-bytes={max_request_bytes}"]
    with Serve(*models, *flags) as server:
        deployment = Deployment(server, *models, max_request_bytes)
        yield server, Harness(server, deployment, planned_peak_bytes(models, flags), **options)


def planned_peak_bytes(models, flags):
    """Returns the peak that `triptych check` prints for each process, by (model, service)."""
    check = run_triptych("check", *models, *flags)
    assert check.returncode == 0, check.stderr
    planned = {}
    model = service = ""
    for line in check.stdout.splitlines():
        if line.startswith("The plan for "):
            model = line.removeprefix("The plan for ").removesuffix(":")
        elif match := _PLAN_LINE.match(line):
            if match[1] != "at its peak":
                service = match[1]
            planned["" if service == "gateway" else model, service] = parse_size(match[2])
    return planned


def _cpu_seconds(processes):
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


def _reset_peak_bytes(process):
    # proc(5): writing 5 resets the peak resident set size to the current one.
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def peak_rss_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", status)[1])
