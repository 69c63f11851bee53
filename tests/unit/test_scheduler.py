from dataclasses import replace

import pytest

from triptych.core.errors import InvalidRequest
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import FinishReason, SamplingParams
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.scheduler import Scheduler

ROOMY = Capacity(
    blocks=32, block_size=4, step_tokens=64, step_requests=8, context_length=64, embedding_tokens=99
)


def scheduler(**changes):
    return Scheduler(replace(ROOMY, **changes))


def add(to, request_id, length, *spans, max_tokens=50, token=1, salt="", stop=()):
    to.add(
        request_id, Prompt((token,) * length, spans, salt), SamplingParams(max_tokens, stop_token_ids=stop)
    )


def step(of):
    """Each chunk as (request, start, end)."""
    plan = of.schedule()
    of.commit(plan, {chunk.request_id: 7 for chunk in plan.chunks if chunk.samples})
    return [(chunk.request_id, chunk.start, chunk.end) for chunk in plan.chunks]


def supply_all(to):
    wanted = to.schedule().wanted_spans
    for request_id, spans in wanted.items():
        for span in spans:
            to.supply(request_id, span)
    return wanted


def test_running_requests_come_first_and_a_long_prompt_takes_what_is_left():
    s = scheduler(step_tokens=5)
    add(s, 0, 2)
    add(s, 1, 9, token=2)
    assert step(s) == [(0, 0, 2), (1, 0, 3)]
    assert step(s) == [(0, 2, 3), (1, 3, 7)]
    assert step(s) == [(0, 3, 4), (1, 7, 9)]
    assert step(s) == [(0, 4, 5), (1, 9, 10)]


@pytest.mark.parametrize(
    ("options", "reason"), [({"stop": {7}}, FinishReason.STOP), ({"max_tokens": 1}, FinishReason.LENGTH)]
)
def test_a_finished_request_returns_its_blocks(options, reason):
    s = scheduler()
    add(s, 0, 9, **options)
    [progress] = s.commit(s.schedule(), {0: 7})
    assert (progress.finish_reason, s.pool.free, s.requests) == (reason, 32, {})


def test_the_newest_is_preempted_and_recomputed_with_its_output():
    s = scheduler(blocks=2, prefix_caching=False)
    add(s, 0, 4, max_tokens=2)
    add(s, 1, 4)
    assert step(s) == [(0, 0, 4), (1, 0, 4)]
    assert step(s) == [(0, 4, 5)]
    assert step(s) == [(1, 0, 5)]


def test_a_prompt_that_fits_the_context_but_not_the_pool_is_refused_at_once():
    s = scheduler(blocks=2)
    with pytest.raises(InvalidRequest, match="9 tokens, but --kv-cache-memory-bytes allows 8"):
        add(s, 0, 9)
    add(s, 1, 8)
    assert step(s) == [(1, 0, 8)]
    assert not s.requests


def test_a_request_that_waits_for_embeddings_holds_up_nobody():
    s = scheduler()
    add(s, 0, 8, MediaSpan("red", 1, 4))
    add(s, 1, 3)
    assert step(s) == [(1, 0, 3)]
    s.supply(0, 0)
    assert step(s) == [(1, 3, 4), (0, 0, 8)]


def test_embeddings_are_asked_for_only_as_there_is_room():
    s = scheduler(embedding_tokens=7)
    for request_id in range(3):
        add(s, request_id, 8, MediaSpan(str(request_id), 1, 3))
    assert supply_all(s) == {0: [0], 1: [0]}
    step(s)
    assert s.media.rows_held == 0


@pytest.mark.parametrize(
    ("second", "salt", "cached", "asked"),
    [
        (MediaSpan("red", 4, 4), "", 12, False),
        (MediaSpan("blue", 4, 4), "", 4, True),
        (MediaSpan("red", 5, 4), "", 4, True),
        (MediaSpan("red", 4, 4), "other", 0, True),
    ],
)
def test_the_prefix_cache_knows_media_and_salts(second, salt, cached, asked):
    s = scheduler()
    add(s, 0, 13, MediaSpan("red", 4, 4), max_tokens=1)
    supply_all(s)
    step(s)
    add(s, 1, 13, second, salt=salt)
    if asked:
        assert supply_all(s) == {1: [0]}
    assert step(s) == [(1, cached, 13)]


@pytest.mark.parametrize(("clip", "cached"), [("first", 8), ("second", 0)])
def test_two_clips_under_one_prompt_share_no_blocks(clip, cached):
    s = scheduler(cross_blocks=2)
    for request_id, key in enumerate(["first", clip]):
        add(s, request_id, 9, MediaSpan(key, 0, 8, SpanUse.CROSS_ATTEND), max_tokens=1)
        supply_all(s)
        chunks = step(s)
    assert chunks == [(1, cached, 9)]


def test_blocks_are_not_shared_before_they_are_computed():
    s = scheduler()
    add(s, 0, 9)
    add(s, 1, 9)
    assert step(s) == [(0, 0, 9), (1, 0, 9)]


def test_a_live_request_waits_for_its_audio_and_holds_up_no_other():
    s = scheduler()
    add(s, 0, 3, MediaSpan("", 0, 20, SpanUse.ADD))
    add(s, 1, 2)
    assert step(s) == [(1, 0, 2)]
    s.extend(0, 2)
    assert step(s) == [(1, 2, 3), (0, 0, 2)]
    assert step(s) == [(1, 3, 4)]
    s.extend(0, 2)
    assert [step(s)[1:] for _ in range(3)] == [[(0, 2, 3)], [(0, 3, 4)], []]


def test_a_live_request_that_could_outgrow_the_pool_is_refused_unless_a_window_bounds_it():
    span = MediaSpan("", 0, 60, SpanUse.ADD)
    with pytest.raises(InvalidRequest, match="--max-segment-seconds makes 60 tokens"):
        add(scheduler(blocks=4), 0, 3, span)
    s = scheduler(blocks=4, window=6, step_tokens=4)
    add(s, 0, 3, span)
    step(s)
    s.extend(0, 60)
    assert [step(s) for _ in range(50)][-1] == [(0, 51, 52)]
    assert (s.pool.free, s.preemptions) == (4, 0)
