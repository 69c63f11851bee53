"""How the decoder spares the cores that it shares: fewer messages, and room for an encoder."""

import subprocess
import sys

import pytest

from triptych.core.errors import InternalError
from triptych.core.sampling import FinishReason
from triptych.core.shared_cores import SharedCores
from triptych.decoder import courtesy
from triptych.decoder.engine import Events
from triptych.decoder.outbox import Outbox
from triptych.decoder.scheduling.plan import Chunk, Progress, StepPlan


def messages(interval, tokens=9):
    """The tokens of one request, made a second apart, as they are sent."""
    sent = []
    outbox = Outbox(interval, lambda events: sent.append([each.token for each in events.progress]))
    outbox.post(Events(), now=0)
    for token in range(tokens):
        finish_reason = FinishReason.LENGTH if token == tokens - 1 else None
        outbox.post(Events([Progress(0, token, token == 0, 0, finish_reason)]), now=token)
    return sent[1:]


def test_tokens_are_gathered_but_the_first_and_the_last_never_wait():
    assert messages(3) == [[0], [1, 2, 3], [4, 5, 6], [7, 8]]
    assert messages(0) == [[token] for token in range(9)]


def test_a_failure_or_a_flush_takes_the_held_tokens_along():
    sent, token, failures = [], Progress(0, 5, False, 0, None), {1: InternalError("no")}
    outbox = Outbox(100, sent.append)
    for events in (Events(), Events([token]), Events(failures=failures), Events([token])):
        outbox.post(events, now=0)
    outbox.flush(now=0)
    outbox.flush(now=0)
    assert sent[1:] == [Events([token], failures), Events([token])]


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


class Threads:
    def halve_threads(self, halved):
        self.halved = halved


@pytest.mark.parametrize(
    ("lengths", "yields"), [([1], True), ([1] * 8, True), ([1] * 9, False), ([1, 2], False)]
)
def test_only_steps_of_few_rows_make_room_and_only_for_a_busy_encoder(tmp_path, monkeypatch, lengths, yields):
    sleeps, threads, path = [], Threads(), str(tmp_path / "cores")
    monkeypatch.setattr(courtesy.time, "sleep", sleeps.append)
    plan = StepPlan([Chunk(0, 0, [1] * length, [], [], False, True) for length in lengths])
    decoder, encoder = courtesy.Courtesy(threads, SharedCores(path)), SharedCores(path)
    with encoder.encoding():
        decoder.before(plan)
    assert (threads.halved, len(sleeps)) == (yields, yields)
    decoder.before(plan)
    assert (threads.halved, len(sleeps)) == (False, yields)
    assert all(0 <= seconds <= courtesy.STEP_SECONDS for seconds in sleeps)
