from dataclasses import replace

import pytest

from support.scheduling import (
    CONFIG,
    CROSS,
    FULL,
    SAMPLED,
    WINDOW,
    add,
    fetch_embeddings,
    make_scheduler,
    num_free_blocks,
    step,
)
from triptych.core.errors import InvalidRequest
from triptych.core.prompt import MediaSpan, SpanUse
from triptych.core.sampling import FinishReason, SamplingParams
from triptych.decoder.scheduling.request import EngineRequest, OutputKind, PromptOutput


def test_running_requests_come_first_and_a_long_prompt_takes_what_is_left():
    scheduler = make_scheduler(max_num_batched_tokens=5)
    add(scheduler, 0, 2)
    add(scheduler, 1, 9, token=2)
    assert step(scheduler) == [(0, 0, 2), (1, 0, 3)]
    assert step(scheduler) == [(0, 2, 3), (1, 3, 7)]
    assert step(scheduler) == [(0, 3, 4), (1, 7, 9)]
    assert step(scheduler) == [(0, 4, 5), (1, 9, 10)]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"stop": {SAMPLED}}, FinishReason.STOP), ({"max_tokens": 1}, FinishReason.LENGTH)],
)
def test_a_finished_request_returns_its_blocks(options, reason):
    scheduler = make_scheduler()
    add(scheduler, 0, 9, **options)
    [output] = scheduler.update_from_output(scheduler.schedule(), {0: [SAMPLED]})
    assert output.finish_reason == reason
    assert num_free_blocks(scheduler) == 32
    assert not scheduler.requests


def test_the_newest_is_preempted_and_recomputed_with_its_output():
    scheduler = make_scheduler(num_blocks=2, enable_prefix_caching=False)
    add(scheduler, 0, 4, max_tokens=2)
    add(scheduler, 1, 4)
    assert step(scheduler) == [(0, 0, 4), (1, 0, 4)]
    assert step(scheduler) == [(0, 4, 5)]
    assert step(scheduler) == [(1, 0, 5)]


def test_a_prompt_that_fits_the_context_but_not_the_pool_is_refused_at_once():
    scheduler = make_scheduler(num_blocks=2)
    with pytest.raises(InvalidRequest, match="9 tokens, but --kv-cache-memory-bytes allows 8"):
        add(scheduler, 0, 9)
    add(scheduler, 1, 8)
    assert step(scheduler) == [(1, 0, 8)]
    assert not scheduler.requests


def test_a_request_that_waits_for_embeddings_holds_up_nobody():
    scheduler = make_scheduler()
    add(scheduler, 0, 8, MediaSpan("red", 1, 4))
    add(scheduler, 1, 3)
    assert step(scheduler) == [(1, 0, 3)]
    scheduler.on_embeddings(0, span_index=0)
    assert step(scheduler) == [(1, 3, 4), (0, 0, 8)]


def test_embeddings_are_fetched_only_as_there_is_room():
    scheduler = make_scheduler(max_embedding_tokens=7)
    for request_id in range(3):
        add(scheduler, request_id, 8, MediaSpan(str(request_id), 1, 3))
    assert fetch_embeddings(scheduler) == {0: [0], 1: [0]}
    step(scheduler)
    assert scheduler.embedding_manager.num_reserved_tokens == 0


@pytest.mark.parametrize(
    ("second", "salt", "num_cached", "is_fetched"),
    [
        (MediaSpan("red", 4, 4), "", 12, False),
        (MediaSpan("blue", 4, 4), "", 4, True),
        (MediaSpan("red", 5, 4), "", 4, True),
        (MediaSpan("red", 4, 4), "other", 0, True),
    ],
)
def test_the_prefix_cache_knows_media_and_salts(second, salt, num_cached, is_fetched):
    scheduler = make_scheduler()
    add(scheduler, 0, 13, MediaSpan("red", 4, 4), max_tokens=1)
    fetch_embeddings(scheduler)
    step(scheduler)
    add(scheduler, 1, 13, second, salt=salt)
    if is_fetched:
        assert fetch_embeddings(scheduler) == {1: [0]}
    assert step(scheduler) == [(1, num_cached, 13)]


@pytest.mark.parametrize(("clip", "num_cached"), [("first", 8), ("second", 0)])
def test_two_clips_under_one_prompt_share_no_blocks(clip, num_cached):
    scheduler = make_scheduler(kv_cache_groups=(FULL, CROSS))
    for request_id, key in enumerate(["first", clip]):
        add(scheduler, request_id, 9, MediaSpan(key, 0, 8, SpanUse.CROSS_ATTEND), max_tokens=1)
        fetch_embeddings(scheduler)
        chunks = step(scheduler)
    assert chunks == [(1, num_cached, 9)]


def test_blocks_are_not_shared_before_they_are_computed():
    scheduler = make_scheduler()
    add(scheduler, 0, 9)
    add(scheduler, 1, 9)
    assert step(scheduler) == [(0, 0, 9), (1, 0, 9)]


def test_a_streaming_request_waits_for_its_audio_and_holds_up_no_other():
    scheduler = make_scheduler()
    add(scheduler, 0, 3, MediaSpan("", 0, 20, SpanUse.ADD))
    add(scheduler, 1, 2)
    assert step(scheduler) == [(1, 0, 2)]
    scheduler.on_streamed_embeddings(0, num_tokens=2)
    assert step(scheduler) == [(1, 2, 3), (0, 0, 2)]
    assert step(scheduler) == [(1, 3, 4)]
    scheduler.on_streamed_embeddings(0, num_tokens=2)
    assert [step(scheduler)[1:] for _ in range(3)] == [[(0, 2, 3)], [(0, 3, 4)], []]


def test_a_streaming_request_that_could_outgrow_the_pool_is_refused_unless_a_window_bounds_it():
    span = MediaSpan("", 0, 60, SpanUse.ADD)
    with pytest.raises(InvalidRequest, match="--max-segment-seconds makes 60 tokens"):
        add(make_scheduler(num_blocks=4), 0, 3, span)
    scheduler = make_scheduler(num_blocks=4, kv_cache_groups=(WINDOW,), max_num_batched_tokens=4)
    add(scheduler, 0, 3, span)
    step(scheduler)
    scheduler.on_streamed_embeddings(0, num_tokens=60)
    assert [step(scheduler) for _ in range(50)][-1] == [(0, 51, 52)]
    assert num_free_blocks(scheduler) == 4
    assert scheduler.num_preemptions == 0


def test_a_sliding_window_group_frees_blocks_while_the_full_group_keeps_them():
    scheduler = make_scheduler(kv_cache_groups=(FULL, WINDOW), max_num_batched_tokens=8)
    add(scheduler, 0, 40)
    for _ in range(6):
        step(scheduler)
    full, window = scheduler.kv_cache_manager.block_tables[0]
    assert (len(full.block_ids), full.num_evicted_tokens) == (11, 0)
    assert (len(window.block_ids), window.num_evicted_tokens) == (2, 36)
    assert num_free_blocks(scheduler) == 32 - 13


def test_the_longest_request_counts_every_group():
    config = replace(CONFIG, num_blocks=14, kv_cache_groups=(FULL, WINDOW), max_num_batched_tokens=2)
    # The window takes 3 blocks, which leaves 11 for the full group.
    assert config.max_request_len == 11 * 4 + 1


@pytest.mark.parametrize(
    ("cached", "num_blocks"), [("..xx", 4), ("xx.x", 2), ("x..x", 1), (".xx.", 3), (".x.x", 0), ("", 0)]
)
def test_a_sliding_window_resumes_where_its_last_blocks_are_cached(cached, num_blocks):
    assert WINDOW.longest_cache_hit([mark == "x" for mark in cached], block_size=4) == num_blocks


def test_a_prefix_hit_is_the_longest_on_which_all_groups_agree():
    scheduler = make_scheduler(num_blocks=12, kv_cache_groups=(FULL, WINDOW), max_num_batched_tokens=4)
    add(scheduler, 0, 29, max_tokens=1)
    while scheduler.requests:
        step(scheduler)
    # The full group has all 28 tokens, but the window's early blocks have been reused for later ones.
    add(scheduler, 1, 29, max_tokens=1)
    assert step(scheduler) == [(1, 28, 29)]
    add(scheduler, 2, 13, max_tokens=1)
    assert step(scheduler) == [(2, 0, 4)]


def test_a_chunk_overruns_the_budget_rather_than_end_inside_a_bidirectional_span():
    scheduler = make_scheduler(max_num_batched_tokens=3, max_bidirectional_tokens=8)
    add(scheduler, 0, 14, MediaSpan("red", 4, 8, is_bidirectional=True))
    add(scheduler, 1, 2)
    assert step(scheduler) == [(1, 0, 2)]
    scheduler.on_embeddings(0, span_index=0)
    assert [step(scheduler)[1] for _ in range(4)] == [(0, 0, 2), (0, 2, 4), (0, 4, 12), (0, 12, 14)]


@pytest.mark.parametrize(("is_bidirectional", "num_cached"), [(False, 12), (True, 4)])
def test_a_prefix_hit_does_not_end_inside_a_bidirectional_span(is_bidirectional, num_cached):
    scheduler = make_scheduler(max_bidirectional_tokens=8)
    for request_id in range(2):
        add(
            scheduler, request_id, 15, MediaSpan("red", 6, 8, is_bidirectional=is_bidirectional), max_tokens=1
        )
        fetch_embeddings(scheduler)
        chunks = step(scheduler)
    assert chunks == [(1, num_cached, 15)]


def test_a_hit_that_a_span_shortens_is_checked_against_the_window_again():
    scheduler = make_scheduler(kv_cache_groups=(FULL, WINDOW), max_bidirectional_tokens=8)
    span = MediaSpan("red", 14, 8, is_bidirectional=True)
    first = add(scheduler, 0, 23, span, max_tokens=1)
    fetch_embeddings(scheduler)
    step(scheduler)
    # A cache with all of the full group's blocks, but only the window's blocks for positions 12 to 20.
    manager = make_scheduler(kv_cache_groups=(FULL, WINDOW)).kv_cache_manager
    keys = [(block_hash, 0) for block_hash in first.block_hashes]
    keys += [(block_hash, 1) for block_hash in first.block_hashes[3:5]]
    for block, key in zip(manager.block_pool.allocate(len(keys)), keys, strict=True):
        manager.block_pool.cache_block(block, key)
    assert manager.find_prefix_hit(EngineRequest(1, first.prompt, SamplingParams(1))).num_tokens == 0


def test_rejected_draft_positions_are_taken_back_and_never_cached():
    scheduler = make_scheduler()
    request = add(scheduler, 0, 4)
    step(scheduler)
    request.draft_token_ids = [2, 3, 4, 5]
    output = scheduler.schedule()
    [chunk] = output.scheduled
    assert chunk.token_ids == [SAMPLED, 2, 3, 4, 5]
    assert chunk.outputs == {OutputKind.SAMPLE: range(4, 9)}
    [token_output] = scheduler.update_from_output(output, {0: [2, 9]})
    assert token_output.token_ids == [2, 9]
    assert len(request.block_hashes) == 1
    assert step(scheduler) == [(0, 6, 7)]


@pytest.mark.parametrize(
    ("options", "token_ids", "reason"),
    [({"stop": {3}}, [2, 3], FinishReason.STOP), ({"max_tokens": 4}, [2, 3, 4], FinishReason.LENGTH)],
)
def test_an_accepted_draft_ends_at_a_stop_token_or_the_length_limit(options, token_ids, reason):
    scheduler = make_scheduler()
    request = add(scheduler, 0, 4, **options)
    step(scheduler)
    request.draft_token_ids = [2, 3, 4, 5]
    output = scheduler.schedule()
    num_sampled = len(output.scheduled[0].outputs[OutputKind.SAMPLE])
    [token_output] = scheduler.update_from_output(output, {0: [2, 3, 4, 5, 6][:num_sampled]})
    assert (token_output.token_ids, token_output.finish_reason) == (token_ids, reason)


def test_wanted_prompt_positions_are_computed_in_spite_of_the_cache_and_need_no_token():
    scheduler = make_scheduler(max_num_batched_tokens=5)
    add(scheduler, 0, 14, max_tokens=1)
    while scheduler.requests:
        step(scheduler)
    add(scheduler, 1, 14, max_tokens=0, output=PromptOutput(OutputKind.POOL, range(6, 14)))
    first = scheduler.schedule()
    assert first.scheduled[0].outputs == {OutputKind.POOL: range(6, 9)}
    assert scheduler.update_from_output(first, {}) == []
    second = scheduler.schedule()
    assert second.scheduled[0].outputs == {OutputKind.POOL: range(9, 14)}
    [output] = scheduler.update_from_output(second, {})
    assert (output.token_ids, output.finish_reason, output.num_cached_tokens) == ([], FinishReason.LENGTH, 4)
