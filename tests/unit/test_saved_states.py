"""Where a model with recurrent layers saves its states, and which prompts resume from them."""

from dataclasses import replace

import pytest

from support.scheduling import (
    FULL,
    SAMPLED,
    STATE,
    add,
    fetch_embeddings,
    make_scheduler,
    num_free_blocks,
    step,
)
from triptych.core.errors import InvalidRequest
from triptych.core.prompt import MediaSpan, Prompt
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.request import EngineRequest

SYSTEM = (1,) * 22


def recurrent_scheduler(**changes):
    """Blocks hold 4 tokens, and a state takes 3 of them."""
    limits = {"num_blocks": 200, "max_model_len": 200, "prompt_tail_tokens": 4, "answer_save_interval": 8}
    return make_scheduler(kv_cache_groups=(FULL, STATE), **limits | changes)


def run(scheduler, *prompts, max_tokens=1):
    """Runs prompts together to their end, and returns how many tokens of each were cached."""
    requests = [
        EngineRequest(
            index, prompt if isinstance(prompt, Prompt) else Prompt(prompt), SamplingParams(max_tokens)
        )
        for index, prompt in enumerate(prompts)
    ]
    for request in requests:
        scheduler.add_request(request)
    if any(request.prompt.spans for request in requests):
        fetch_embeddings(scheduler)
    while scheduler.requests:
        step(scheduler)
    return [request.num_cached_tokens for request in requests]


def num_saved(scheduler):
    return len(scheduler.kv_cache_manager.block_pool.cached_states)


@pytest.mark.parametrize("length", range(20, 24))
def test_a_turn_that_diverges_just_before_the_end_of_the_last_prompt_resumes(length):
    scheduler = recurrent_scheduler()
    run(scheduler, (1,) * length)
    assert run(scheduler, (1,) * (length - 4) + (2,) * 20) == [16]


def test_a_turn_that_repeats_the_answer_resumes_near_its_end_and_one_state_is_kept_for_it():
    scheduler = recurrent_scheduler()
    run(scheduler, (1,) * 10, max_tokens=33)
    assert num_saved(scheduler) == 2
    assert run(scheduler, (1,) * 10 + (SAMPLED,) * 33 + (2,) * 5) == [40]


def test_another_question_resumes_at_the_end_of_each_picture():
    first = Prompt((1,) * 60, (MediaSpan("a", 2, 12), MediaSpan("b", 15, 14)))
    scheduler = recurrent_scheduler()
    run(scheduler, first)
    assert run(scheduler, replace(first, token_ids=(1,) * 30 + (2,) * 9)) == [28]
    assert run(scheduler, Prompt((1,) * 15 + (2,) * 9, first.spans[:1])) == [12]


def test_the_third_prompt_after_a_shared_system_prompt_resumes_at_its_end():
    prompts = [SYSTEM + (token,) * 20 for token in range(2, 6)]
    scheduler = recurrent_scheduler()
    assert [run(scheduler, prompt) for prompt in prompts] == [[0], [0], [20], [20]]
    assert run(recurrent_scheduler(), *prompts) == [0, 0, 20, 20]


def test_choices_of_one_prompt_compute_it_once():
    assert run(recurrent_scheduler(), *[SYSTEM] * 4) == [0, 16, 16, 16]


def test_unrelated_prompts_share_a_step_though_each_stops_to_save():
    scheduler = recurrent_scheduler()
    for index in range(3):
        add(scheduler, index, 14, token=index + 1)
    assert step(scheduler) == [(0, 0, 8), (1, 0, 8), (2, 0, 8)]


def test_a_preempted_request_resumes_in_its_answer():
    scheduler = recurrent_scheduler()
    request = add(scheduler, 0, 10)
    while request.num_computed_tokens < 27:
        step(scheduler)
    scheduler.preempt(request)
    assert step(scheduler) == []
    assert step(scheduler) == [(0, 24, 28)]


def test_nothing_is_saved_and_no_chunk_is_cut_without_the_prefix_cache():
    scheduler = recurrent_scheduler(enable_prefix_caching=False)
    add(scheduler, 0, 22)
    assert step(scheduler) == [(0, 0, 22)]
    while scheduler.requests:
        step(scheduler)
    assert num_saved(scheduler) == 0


def test_a_request_that_needs_the_whole_pool_takes_over_the_saved_state_that_it_resumes_from():
    scheduler = recurrent_scheduler(num_blocks=15)
    assert scheduler.config.max_request_len == 12 * 4 + 1
    run(scheduler, SYSTEM)
    assert num_free_blocks(scheduler) == 15
    assert run(scheduler, SYSTEM + (2,) * 26) == [16]
    assert scheduler.num_preemptions == num_saved(scheduler) == 0
    with pytest.raises(InvalidRequest, match="--kv-cache-memory-bytes allows 48"):
        add(scheduler, 0, 49)


def test_saved_states_cost_no_running_request_its_place():
    def most_running(**changes):
        scheduler = recurrent_scheduler(num_blocks=40, max_num_batched_tokens=200, **changes)
        run(scheduler, *[(token,) * 12 for token in range(20, 24)])
        for index in range(5):
            add(scheduler, index, 12, token=index + 1, max_tokens=9)
        counts = []
        while scheduler.requests:
            step(scheduler)
            counts.append(len(scheduler.running))
        return max(counts), scheduler.num_preemptions

    assert most_running() == most_running(enable_prefix_caching=False) == (5, 0)


def test_a_state_in_use_outlasts_a_burst_of_prompts_that_never_come_again():
    scheduler = recurrent_scheduler(num_blocks=140)
    run(scheduler, SYSTEM, SYSTEM)
    for token in range(2, 28):
        run(scheduler, (token,) * 8)
    assert num_saved(scheduler) < 26
    assert run(scheduler, SYSTEM) == [16]


def test_a_prompt_of_many_pictures_leaves_other_conversations_their_states():
    scheduler = recurrent_scheduler(num_blocks=120, max_embedding_tokens=400)
    run(scheduler, SYSTEM)
    run(scheduler, Prompt((2,) * 160, tuple(MediaSpan(f"{start}", start, 4) for start in range(0, 160, 4))))
    assert run(scheduler, SYSTEM) == [16]


def test_a_failed_request_takes_back_the_states_that_it_saved():
    scheduler = recurrent_scheduler()
    run(scheduler, SYSTEM)
    request = add(scheduler, 0, 40)
    while not request.has_sampled:
        step(scheduler)
    assert num_saved(scheduler) == 3
    scheduler.kv_cache_manager.evict_computed_blocks(request)
    scheduler.remove_request(0)
    assert num_saved(scheduler) == 1
    assert run(scheduler, (1,) * 40) == [16]


def test_a_state_ages_from_the_end_of_its_request():
    scheduler = recurrent_scheduler(num_blocks=48, answer_save_interval=200)
    add(scheduler, 0, len(SYSTEM), max_tokens=9)
    step(scheduler)
    for index in range(1, 4):
        add(scheduler, index, 8, token=index + 1, max_tokens=1)
    while scheduler.requests:
        step(scheduler)
    for token in range(10, 15):
        run(scheduler, (token,) * 8)
    assert run(scheduler, SYSTEM, (2,) * 8) == [16, 0]
