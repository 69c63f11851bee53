"""The watchdog's step timeout, on a fake clock."""

from types import SimpleNamespace

from triptych.core.watchdog import Watchdog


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
