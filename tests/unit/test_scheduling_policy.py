"""No client's request holds up the others: for embeddings, for the token budget, or for blocks."""

from collections import Counter

import pytest

from support.scheduling import add, fetch_embeddings, make_scheduler, num_free_blocks, step
from triptych.core.fair_queue import MAX_SHARES
from triptych.core.prompt import MediaSpan


def add_picture(scheduler, request_id, num_embeds, **options):
    return add(scheduler, request_id, num_embeds + 1, MediaSpan(str(request_id), 0, num_embeds), **options)


def ids(chunks):
    return [request_id for request_id, _, _ in chunks]


def add_choices(scheduler, count, length, **options):
    """Adds the choices of one parent as the tokenizer does: the others after the first one's prefill."""
    first = add(scheduler, 0, length, parent="many", **options)
    while not first.has_sampled:
        step(scheduler)
    return [first, *(add(scheduler, index, length, parent="many", **options) for index in range(1, count))]


def test_embeddings_beyond_the_budget_hold_up_only_others_of_their_size():
    scheduler = make_scheduler(max_embedding_tokens=20)
    for request_id, num_embeds in enumerate([40, 40, 4]):
        add_picture(scheduler, request_id, num_embeds)
    assert set(scheduler.schedule().spans_to_fetch) == {0, 2}
    scheduler.remove_request(0)
    assert set(scheduler.schedule().spans_to_fetch) == {1}


def test_one_parents_embeddings_leave_room_for_another_parents_of_the_same_size():
    scheduler = make_scheduler(max_embedding_tokens=20)
    for request_id in range(10):
        add_picture(scheduler, request_id, 4, parent="many")
    assert len(scheduler.schedule().spans_to_fetch) == 3
    add_picture(scheduler, 10, 4)
    assert set(scheduler.schedule().spans_to_fetch) == {10}


def test_a_preempted_request_keeps_its_place_in_the_queue_for_embeddings():
    scheduler = make_scheduler(max_embedding_tokens=1, enable_prefix_caching=False)
    oldest = add_picture(scheduler, 0, 4)
    fetch_embeddings(scheduler)
    step(scheduler)
    for request_id in (1, 2, 3):
        add_picture(scheduler, request_id, 4)
    assert set(scheduler.schedule().spans_to_fetch) == {1}
    scheduler.preempt(oldest)
    scheduler.remove_request(1)
    assert set(scheduler.schedule().spans_to_fetch) == {0}


def test_a_short_prompt_overtakes_a_long_prefill_and_one_of_its_size_does_not():
    scheduler = make_scheduler(max_num_batched_tokens=8)
    add(scheduler, 0, 40)
    step(scheduler)
    add(scheduler, 1, 36, token=2)
    add(scheduler, 2, 5, token=3)
    assert step(scheduler) == [(2, 0, 5), (0, 8, 11)]
    assert step(scheduler) == [(2, 5, 6), (0, 11, 18)]


def test_a_shorter_prompt_waits_for_a_prefill_of_the_same_prefix():
    scheduler = make_scheduler(max_num_batched_tokens=8)
    add(scheduler, 0, 60)
    step(scheduler)
    add(scheduler, 1, 25)
    assert [step(scheduler) for _ in range(3)] == [[(0, 8, 16)], [(0, 16, 24)], [(1, 24, 25), (0, 24, 31)]]


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
@pytest.mark.parametrize("num_blocks", [64, 16])
def test_a_long_prompt_ends_though_short_ones_never_stop_coming(num_blocks, enable_prefix_caching):
    scheduler = make_scheduler(
        max_num_batched_tokens=4, num_blocks=num_blocks, enable_prefix_caching=enable_prefix_caching
    )
    long = add(scheduler, 0, 62, max_tokens=1)
    # The short ones, which would fill every step, cost at most MAX_SHARES times as much.
    # Its cost doubles if preemptions make it compute its prompt again.
    cost = 62 if enable_prefix_caching else 2 * 62
    for request_id in range(1, (MAX_SHARES + 1) * cost // 4):
        step(scheduler)
        add(scheduler, request_id, 4, token=request_id + 1, max_tokens=1)
    assert long.has_sampled


def test_a_short_prompt_preempts_a_prefill_that_holds_the_whole_pool_and_it_loses_nothing():
    scheduler = make_scheduler(max_num_batched_tokens=4, num_blocks=16)
    add(scheduler, 0, 62)
    step(scheduler)
    assert num_free_blocks(scheduler) == 0
    add(scheduler, 1, 3, token=2, max_tokens=2)
    assert [step(scheduler) for _ in range(3)] == [[(1, 0, 3)], [(1, 3, 4)], [(0, 4, 8)]]


def test_a_long_prefill_takes_only_a_share_of_each_step_while_a_small_request_is_there():
    scheduler = make_scheduler(max_model_len=1024, num_blocks=256)
    add(scheduler, 0, 900)
    assert step(scheduler) == [(0, 0, 64)]
    add(scheduler, 1, 3, token=2, max_tokens=2)
    assert step(scheduler) == [(1, 0, 3), (0, 64, 68)]
    assert step(scheduler) == [(1, 3, 4), (0, 68, 72)]
    assert step(scheduler) == [(0, 72, 136)]


def test_a_prefills_chunks_shrink_to_a_quarter_as_its_context_grows():
    scheduler = make_scheduler(max_num_batched_tokens=256, max_model_len=20_000, block_size=1024)
    add(scheduler, 0, 19_000)
    lengths = [end - start for _ in range(180) for _, start, end in step(scheduler)]
    assert lengths == [256] * 16 + [128] * 32 + [86] * 48 + [64] * 84


@pytest.mark.parametrize(("prompt_length", "num_per_step"), [(9, 4), (2101, 2)])
def test_many_choices_take_turns_beside_a_small_request(prompt_length, num_per_step):
    scheduler = make_scheduler(max_num_seqs=32, max_model_len=4096, num_blocks=1024)
    choices = add_choices(scheduler, 16, prompt_length)
    step(scheduler)
    assert len(step(scheduler)) == 16
    assert [choice.num_cached_tokens for choice in choices[1:]] == [prompt_length - 1] * 15
    add(scheduler, 16, 3, token=2)
    num_turns = Counter(request_id for _ in range(8) for request_id in ids(step(scheduler)))
    assert num_turns == dict.fromkeys(range(16), num_per_step // 2) | {16: 8}


@pytest.mark.parametrize("limit", [{"max_num_seqs": 4}, {"num_blocks": 6}])
def test_a_new_parent_preempts_the_newest_of_many_choices_and_goes_ahead_of_the_rest(limit):
    scheduler = make_scheduler(max_num_batched_tokens=256, **limit)
    add_choices(scheduler, 10, 9)
    assert ids(step(scheduler)) == [0, 1, 2, 3]
    add(scheduler, 10, 2, token=2, max_tokens=2)
    assert [ids(step(scheduler)) for _ in range(2)] == [[0, 1, 2, 10]] * 2
    assert scheduler.num_preemptions == 1


def test_parents_of_one_request_each_do_not_preempt_each_other_for_a_place():
    scheduler = make_scheduler(max_num_seqs=2)
    for request_id in range(3):
        add(scheduler, request_id, 2, token=request_id)
    assert [ids(step(scheduler)) for _ in range(3)] == [[0, 1]] * 3


def test_running_out_of_blocks_hits_the_parent_with_the_most_requests_first():
    scheduler = make_scheduler(num_blocks=4)
    for request_id in range(3):
        add(scheduler, request_id, 3, token=request_id, parent="many")
    step(scheduler)
    add(scheduler, 3, 1)
    assert ids(step(scheduler)) == [0, 1, 2, 3]
    assert ids(step(scheduler)) == [0, 3]


def test_a_lower_priority_value_goes_first_whatever_its_size():
    scheduler = make_scheduler(max_num_seqs=1)
    for request_id, (length, priority) in enumerate([(2, 1), (2, 0), (30, -5)]):
        add(scheduler, request_id, length, max_tokens=1, token=request_id, priority=priority)
    assert [ids(step(scheduler)) for _ in range(3)] == [[2], [1], [0]]


def test_an_urgent_request_preempts_the_least_urgent_and_never_the_reverse():
    scheduler = make_scheduler(max_num_seqs=2)
    add(scheduler, 0, 2, priority=2)
    step(scheduler)
    add(scheduler, 1, 2, priority=1)
    step(scheduler)
    add(scheduler, 2, 2, max_tokens=3, priority=0)
    assert [sorted(ids(step(scheduler))) for _ in range(4)] == [[1, 2], [1, 2], [1, 2], [0, 1]]
    assert scheduler.num_preemptions == 1
