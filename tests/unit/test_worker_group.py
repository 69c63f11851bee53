"""The process group of tensor-parallel ranks."""

import subprocess
import sys

import pytest

_USES_THE_STORE_LATER = """
import datetime, os, sys, torch
from triptych.core.settings import Settings
from triptych.decoder.execution.worker_group import WorkerGroup

workers = WorkerGroup(Settings(sys.argv[1], device="cpu", tensor_parallel_size=2))
workers.connect(torch.device("cpu"))
store = torch.distributed.distributed_c10d._get_default_store()
store.set_timeout(datetime.timedelta(seconds=2))
print(store.check(["exception_dump"]), flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_the_store_can_be_polled_after_the_ranks_have_met(tiny_llama):
    """NCCL's monitor makes this call every second."""
    output = subprocess.check_output(
        [sys.executable, "-c", _USES_THE_STORE_LATER, tiny_llama], text=True, timeout=120
    )
    assert output.splitlines()[-1] == "False"
