"""A short form of benchmarks/chaos.py."""

import pytest

from support import chaos


@pytest.mark.slow
def test_no_valid_request_fails_or_differs_while_stages_are_killed_and_paused(tiny_idefics3, tiny_voxtral):
    results = chaos.run(tiny_idefics3, tiny_voxtral, num_requests=100, fault_interval=1.5)
    assert results["failures"] == []
    assert results["tracebacks"] == 0
    assert results["kills"] > 0
    assert results["pauses"] > 0
    assert results["failovers"] > 0
