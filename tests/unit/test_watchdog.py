from types import SimpleNamespace

from triptych.core import watchdog


def test_a_step_is_stuck_only_after_time_in_which_the_process_ran(monkeypatch):
    clock = SimpleNamespace(seconds=100.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(watchdog, "time", clock)
    dog = watchdog.Watchdog(step_timeout=10)

    def is_healthy_after(seconds):
        clock.seconds += seconds
        return dog.healthy

    with dog.step():
        assert is_healthy_after(3600)
        assert [is_healthy_after(0.5) for _ in range(20)] == [True] * 17 + [False] * 3
    assert dog.healthy
