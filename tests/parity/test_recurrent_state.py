"""Saved states, preemption and failures change no bit of a recurrent model's answers."""

import random
from dataclasses import replace

import pytest
import torch

from support.engines import Request, preempting, run_requests
from support.in_process import Stages
from triptych.core.errors import InvalidRequest
from triptych.core.prompt import MediaSpan, Prompt
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.request import EngineRequest

PARAMS = SamplingParams(6, temperature=1, seed=1, logprobs=1)
POISON = 287


@pytest.fixture(scope="module")
def stages(folders, cpu_kernels):
    return Stages(folders["qwen3_5"], cpu_kernels)


def text(seed, length):
    return tuple(random.Random(seed).choices(range(3, 259), k=length))


def about_picture(stages, question, params=PARAMS):
    """A prompt whose picture has the positions 4 to 140."""
    embeddings = torch.randn(136, stages.model.hidden_size, generator=torch.Generator().manual_seed(0))
    prompt = Prompt((1,) * 140 + question, (MediaSpan("picture", 4, 136, grid_width=17),))
    return Request(prompt, params, (embeddings,))


def answers(results):
    return [(result.error, result.tokens, result.logprobs) for result in results]


def uncached(stages, requests):
    """The answer to each request alone, with no state ever saved or copied."""
    engine = stages.engine(enable_prefix_caching=False)
    return answers(result for request in requests for result in run_requests(engine, [request]))


def test_later_turns_and_other_questions_resume_and_give_the_same_bits(stages):
    question = text(0, 70)
    first = about_picture(stages, question, replace(PARAMS, max_tokens=60))
    engine = stages.engine()
    [answer] = run_requests(engine, [first])
    later = [
        about_picture(stages, text(1, 30)),
        about_picture(stages, question[:-4] + text(2, 30)),
        about_picture(stages, (*question, *answer.tokens, *text(3, 9))),
    ]
    results = run_requests(engine, later)
    assert [result.cached_tokens for result in results] == [128, 192, 256]
    assert [result.num_fetched_spans for result in results] == [1, 0, 0]
    assert answers([answer, *results]) == uncached(stages, [first, *later])


def test_choices_and_prompts_with_one_system_prompt_share_it(stages):
    requests = [Request(Prompt(text(0, 130) + text(seed, 90)), PARAMS) for seed in (1, 2, 3)]
    requests += [replace(requests[0], sampling=replace(PARAMS, seed=seed)) for seed in (2, 3)]
    results = run_requests(stages.engine(), requests)
    assert [result.cached_tokens for result in results] == [0, 0, 128, 192, 192]
    assert answers(results) == uncached(stages, requests)


@pytest.mark.parametrize("is_pool_full", [False, True])
def test_preemption_changes_no_bit(stages, is_pool_full):
    params = replace(PARAMS, max_tokens=70)
    requests = [about_picture(stages, text(0, 10), params)]
    requests += [Request(Prompt(text(seed, 50)), params) for seed in (1, 2)]
    if is_pool_full:
        engine = stages.engine(
            num_blocks=2 * stages.blocks_needed(requests[1]) - 1, max_num_batched_tokens=37
        )
        results = run_requests(engine, requests)
    else:
        engine = stages.engine(max_num_batched_tokens=37)
        results = run_requests(engine, requests, before_step=preempting(engine, every=23))
    assert engine.scheduler.num_preemptions
    assert answers(results) == uncached(stages, requests)


def test_a_request_resumed_on_another_decoder_continues_with_the_same_bits(stages):
    request = about_picture(stages, text(0, 10), replace(PARAMS, max_tokens=60))
    [(_, tokens, logprobs)] = uncached(stages, [request])
    resumed = replace(request, prompt=replace(request.prompt, resumed_token_ids=tuple(tokens[:50])))
    assert answers(run_requests(stages.engine(), [resumed])) == [(None, tokens[50:], logprobs[50:])]


@pytest.mark.parametrize("fails_in_answer", [False, True])
def test_a_batch_that_fails_after_its_states_have_advanced_ends_only_its_cause(
    stages, monkeypatch, fails_in_answer
):
    innocent = [about_picture(stages, text(0, 10)), Request(Prompt(text(1, 5)), PARAMS)]
    expected = uncached(stages, innocent)
    if fails_in_answer:
        bad = Request(Prompt(text(2, 90)), replace(PARAMS, logit_bias={POISON: 100}))
    else:
        bad = Request(Prompt((*text(2, 89), POISON)), PARAMS)
    engine = stages.engine()
    sample = engine.model_runner._sample

    def failing_sample(chunks, logits):
        if any(POISON in chunk.token_ids for chunk in chunks):
            raise RuntimeError("poison")
        return sample(chunks, logits)

    monkeypatch.setattr(engine.model_runner, "_sample", failing_sample)
    *results, failed = run_requests(engine, [*innocent, bad])
    assert "poison" in str(failed.error)
    assert engine.scheduler.num_preemptions
    assert answers(results) == expected
    assert not engine._isolated_until
    [after] = run_requests(engine, [Request(Prompt(text(2, 89)), PARAMS)])
    assert (after.error, after.cached_tokens) == (None, 0)


def test_a_draft_is_refused(stages):
    engine = stages.engine()
    engine.add_request(EngineRequest(0, Prompt(text(0, 5)), PARAMS))
    with pytest.raises(InvalidRequest, match="recurrent layers"):
        engine.set_draft_tokens(0, [5])
