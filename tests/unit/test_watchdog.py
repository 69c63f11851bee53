"""The watchdog's step timeout, on a fake clock."""

import threading
from types import SimpleNamespace

import pytest
import torch

from triptych.core.watchdog import Watchdog
from triptych.kernels.reference import ReferenceKernels


def test_step_timeout_leaves_out_time_when_the_process_was_paused(monkeypatch):
    clock = SimpleNamespace(seconds=100.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr("triptych.core.watchdog.time", clock)
    watchdog = Watchdog(step_timeout=10)

    def is_healthy_after(seconds):
        clock.seconds += seconds
        return watchdog.is_healthy

    with watchdog.step():
        # An hour between two readings is a pause, and counts as one second.
        assert is_healthy_after(3600)
        assert [is_healthy_after(0.5) for _ in range(20)] == [True] * 17 + [False] * 3
    assert watchdog.is_healthy


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_step_is_stuck_only_once_its_kernels_stop_making_progress(monkeypatch, cpu_kernels, backend):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr("triptych.core.watchdog.time", clock)
    kernels = cpu_kernels if backend == "cpu" else ReferenceKernels()
    watchdog = Watchdog(3, kernels.progress)
    layer = kernels.pack(torch.ones(4, 4))

    def is_healthy_a_second_later():
        clock.seconds += 1
        return watchdog.is_healthy

    with watchdog.step():
        for _ in range(10):
            kernels.linear(torch.ones(1, 4), layer, torch.empty(1, 4))
            assert is_healthy_a_second_later()
        assert [is_healthy_a_second_later() for _ in range(4)] == [True, True, False, False]


def test_the_cpu_kernels_progress_within_one_call(cpu_kernels):
    layer = cpu_kernels.pack(torch.ones(2048, 2048))
    x = torch.ones(2048, 2048)
    thread = threading.Thread(target=cpu_kernels.linear, args=(x, layer, torch.empty_like(x)))
    readings = set()
    thread.start()
    while thread.is_alive():
        readings.add(cpu_kernels.progress())
    # Readings before, during and after the call would make only three.
    assert len(readings) > 4
