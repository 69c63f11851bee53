import fcntl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from triptych.core import shared_cores
from triptych.core.settings import Settings
from triptych.core.shared_cores import SharedCores
from triptych.decoder import encoder_backoff
from triptych.decoder.scheduling.output import ScheduledRequest, SchedulerOutput

NUM_CORES = 8
ENCODER = f"""
import sys
from triptych.core import shared_cores
shared_cores.usable_cores = lambda: {NUM_CORES}
with shared_cores.SharedCores(sys.argv[1], int(sys.argv[2])).encoding():
    print(flush=True)
    sys.stdin.readline()
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_cores, "usable_cores", lambda: NUM_CORES)
    return str(tmp_path / "cores")


@pytest.fixture
def start_encoder(path):
    """Starts a process that is busy encoding with so many threads until it reads a line."""
    with ExitStack() as stack:

        def start(num_threads):
            command = [sys.executable, "-c", ENCODER, path, str(num_threads)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            stack.enter_context(process).stdout.readline()
            return process

        yield start


@pytest.fixture
def throttle(monkeypatch):
    """Runs the backoff after a step of so many seconds. Returns (whether it halved, its pause)."""

    def run(cores, chunk_lengths=(1,), step_seconds=0.02):
        halvings = []
        pauses = []
        clock = SimpleNamespace(monotonic=lambda: 0, sleep=pauses.append)
        monkeypatch.setattr(encoder_backoff, "time", clock)
        backoff = encoder_backoff.EncoderBackoff(SimpleNamespace(halve_threads=halvings.append), cores)
        clock.monotonic = lambda: step_seconds
        backoff.throttle(SchedulerOutput([ScheduledRequest(0, 0, [1] * n, (), {}) for n in chunk_lengths]))
        return *halvings, round(sum(pauses), 3)

    return run


def test_encoders_threads_add_up_and_are_free_once_they_finish_or_die(path, start_encoder):
    cores = SharedCores(path)

    def num_free_cores():
        return sum(not cores.would_slow_encoders(count) for count in range(1, NUM_CORES + 1))

    first = start_encoder(3)
    second = start_encoder(2)
    assert num_free_cores() == 3
    first.stdin.write(b"\n")
    first.stdout.readline()
    assert num_free_cores() == 6
    second.kill()
    second.wait()
    assert num_free_cores() == 8


def test_a_decoder_yields_only_as_much_as_it_takes_to_fit_beside_the_encoder(path, start_encoder, throttle):
    start_encoder(5)
    decoders = [SharedCores(path, num_threads) for num_threads in (3, 6, 8)]
    assert [throttle(cores) for cores in decoders] == [(False, 0), (True, 0), (True, 0.013)]
    limits = [encoder_backoff.EncoderBackoff(None, cores).max_prefill_tokens() for cores in decoders]
    assert limits == [None, 64, 64]


def test_an_encoder_that_does_not_count_its_threads_may_use_every_core(path):
    with Path(path).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        assert SharedCores(path).would_slow_encoders(1)


@pytest.mark.parametrize(("encoder", "decoder"), [("cpu", "cpu"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_stage_on_a_gpu_neither_yields_nor_is_yielded_to(path, encoder, decoder):
    with SharedCores.from_settings(Settings(device=encoder, shared_cores_file=path)).encoding():
        cores = SharedCores.from_settings(Settings(device=decoder, shared_cores_file=path))
        assert cores.would_slow_encoders(NUM_CORES) == (encoder == decoder)


@pytest.mark.parametrize(
    ("chunk_lengths", "is_throttled"), [([1], True), ([1] * 8, True), ([1] * 9, False), ([1, 2], False)]
)
def test_only_small_decode_steps_beside_a_busy_encoder_are_throttled(
    path, throttle, chunk_lengths, is_throttled
):
    with SharedCores(path).encoding():
        assert throttle(SharedCores(path), chunk_lengths) == (is_throttled, 0.013 * is_throttled)
    assert throttle(SharedCores(path), chunk_lengths) == (False, 0)


@pytest.mark.parametrize(("step_seconds", "pause"), [(0.001, 0.002), (0.014, 0.019), (0.05, 0)])
def test_a_pause_is_short_beside_a_short_step(path, throttle, step_seconds, pause):
    with SharedCores(path).encoding():
        assert throttle(SharedCores(path), step_seconds=step_seconds) == (True, pause)
