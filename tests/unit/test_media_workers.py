"""A media subprocess that crashes, hangs or swells ends only its own job."""

from pathlib import Path

import psutil
import pytest

from triptych.tokenizer.media import workers
from triptych.tokenizer.media.workers import Limits, WorkerFailure, run_job


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        ("crash", "its decoder crashed"),
        ("spin", "far longer"),
        ("sleep", "far longer"),
        ("allocate", "more memory"),
    ],
)
def test_a_job_that_goes_wrong_is_refused_and_leaves_no_process(monkeypatch, job, problem):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    if job == "sleep":
        monkeypatch.setattr(workers, "_WALL_SECONDS_PER_CPU_SECOND", 1)
    children = psutil.Process().children()
    with pytest.raises(WorkerFailure, match=f"the video .*{problem}"):
        list(run_job(f"support.jobs:{job}", (), Limits("video", cpu_seconds=1, num_bytes=2**27)))
    assert psutil.Process().children() == children
