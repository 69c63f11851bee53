import subprocess
import sys
from types import SimpleNamespace

import pytest

from triptych.core.shared_cores import SharedCores
from triptych.decoder import encoder_backoff
from triptych.decoder.scheduling.output import ScheduledRequest, SchedulerOutput


def test_an_encoder_that_dies_leaves_the_cores_free(tmp_path):
    program = f"""
from triptych.core.shared_cores import SharedCores
with SharedCores({str(tmp_path / "cores")!r}).encoding():
    print(flush=True)
    input()
"""
    cores = SharedCores(str(tmp_path / "cores"))
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as encoder:
        encoder.stdout.readline()
        assert cores.is_encoding()
        encoder.kill()
    assert not cores.is_encoding()


@pytest.mark.parametrize(
    ("chunk_lengths", "is_throttled"), [([1], True), ([1] * 8, True), ([1] * 9, False), ([1, 2], False)]
)
def test_only_small_decode_steps_beside_a_busy_encoder_are_throttled(
    tmp_path, monkeypatch, chunk_lengths, is_throttled
):
    sleeps = []
    halvings = []
    path = str(tmp_path / "cores")
    monkeypatch.setattr(encoder_backoff.time, "sleep", sleeps.append)
    step = SchedulerOutput([ScheduledRequest(0, 0, [1] * length, (), {}) for length in chunk_lengths])
    backoff = encoder_backoff.EncoderBackoff(
        SimpleNamespace(halve_threads=halvings.append), SharedCores(path)
    )
    with SharedCores(path).encoding():
        backoff.throttle(step)
    backoff.throttle(step)
    assert halvings == [is_throttled, False]
    assert len(sleeps) == is_throttled
    assert all(0 <= seconds <= encoder_backoff.MIN_STEP_INTERVAL_SECONDS for seconds in sleeps)
