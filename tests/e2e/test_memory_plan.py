"""The plan of `triptych check` is within 15% of each process's resident memory."""

import runpy
from pathlib import Path

import pytest

from support.models import MINILM, SMOLLM, WHISPER


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM, WHISPER, MINILM])
def test_each_process_takes_what_is_planned(model):
    compare = runpy.run_path(Path(__file__).parents[2] / "benchmarks/memory.py")["compare"]
    for service, (planned, resident) in compare(model).items():
        assert planned == pytest.approx(resident, rel=0.15), service
