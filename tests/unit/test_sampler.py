import math

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from triptych.core.errors import InternalError, InvalidRequest, StartupError
from triptych.core.sampling import SamplingParams, ThinkingBudget, TokenRule
from triptych.decoder.execution.logits_processors import SamplingContext
from triptych.decoder.execution.sampler import SamplingState, sample_on_cpu
from triptych.tokenizer.chat.defaults import SamplingDefaults
from triptych.v1 import inference_pb2

LOGITS = [0.5, 2.0, -1.0, 1.5, 0.0, 1.0]


def draws(count, logits=LOGITS, prompt_token_ids=(), **params):
    """The tokens of a request whose every position has the same logits."""
    state = SamplingState(SamplingContext(SamplingParams(1, **params), prompt_token_ids))
    token_ids = []
    for _ in range(count):
        [result] = sample_on_cpu([state], torch.tensor([logits], dtype=torch.float32))
        if isinstance(result, Exception):
            raise result
        state.advance(result.token_id)
        token_ids.append(result.token_id)
    return token_ids


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (2, 3, 1), (1, 0, 0.75), (1.5, 4, 0.6)]
)
def test_draws_follow_transformers_distribution(temperature, top_k, top_p):
    scores = torch.tensor([LOGITS])
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 6),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(1)[0].numpy()
    shares = np.bincount(draws(5000, temperature=temperature, top_k=top_k, top_p=top_p), minlength=6) / 5000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert ((shares == 0) == (expected == 0)).all()


def test_the_seed_decides_the_draws():
    assert (
        draws(30, temperature=1, seed=-5)
        == draws(30, temperature=1, seed=-5)
        != draws(30, temperature=1, seed=5)
    )


@pytest.mark.parametrize(
    "params",
    [{"temperature": 1e-30}, {"temperature": 1, "top_p": 1e-300}, {"temperature": 1e300, "top_k": 1}],
)
def test_extremes_are_greedy(params):
    assert set(draws(20, **params)) == {1}


def test_biases_and_rules_apply_where_they_say():
    assert draws(1, logit_bias={2: 5}) == [2]
    rules = TokenRule(0, 1, (2, 4), pick_best=True), TokenRule(1, 3, (1,)), TokenRule(2, 3, (3,))
    assert draws(4, rules=rules) == [4, 3, 5, 1]


def test_penalties_count_the_right_tokens():
    # Token 1 falls from 2.0 to 1.0 for being in the prompt, and token 3 to 0.75 once it is in the output.
    assert draws(2, prompt_token_ids=(1,), repetition_penalty=2) == [3, 1]
    assert draws(4, prompt_token_ids=(1,), presence_penalty=0.6) == [1, 3, 1, 1]
    assert draws(4, prompt_token_ids=(1,), frequency_penalty=0.6) == [1, 3, 1, 5]


def test_bad_words_ban_a_last_token_only_after_the_others():
    assert draws(5, bad_words=((1, 1),)) == [1, 3, 1, 3, 1]
    assert draws(4, bad_words=((1,), (3, 3, 3)), prompt_token_ids=(3, 3)) == [3, 3, 5, 3]
    with pytest.raises(InvalidRequest, match="bad_words: they ban every token"):
        draws(1, bad_words=tuple((token_id,) for token_id in range(6)))


@pytest.mark.parametrize(
    ("budget", "rules", "expected"),
    [
        (ThinkingBudget(2, end_token_id=2), (), [1, 1, 2, 1]),
        (ThinkingBudget(0, end_token_id=2), (), [2, 1, 1, 1]),
        (ThinkingBudget(0, end_token_id=2), (TokenRule(0, 1, (2,)),), [1, 2, 1, 1]),
        (ThinkingBudget(2, end_token_id=2, start_token_id=1), (TokenRule(0, 1, (1,)),), [3, 1, 1, 2]),
        (ThinkingBudget(1, end_token_id=2, start_token_id=4), (), [1, 1, 1, 1]),
        (ThinkingBudget(1, end_token_id=2, tool_call_token_id=1), (), [1, 1, 1, 1]),
    ],
)
def test_a_thinking_budget_forces_the_end_once_and_as_soon_as_it_is_allowed(budget, rules, expected):
    assert draws(4, thinking_budget=budget, rules=rules) == expected


def test_stop_tokens_are_banned_until_min_tokens():
    assert draws(3, stop_token_ids=frozenset({1}), min_tokens=2) == [3, 3, 1]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_broken_logits_are_an_error_and_not_a_token(bad):
    with pytest.raises(InternalError, match="not finite"):
        draws(1, [1, bad, 2])


def complete(config, **asked):
    return SamplingDefaults(config, 9, vocab_size=10, context_length=100).complete(
        inference_pb2.SamplingParams(**asked), 40
    )


def test_unset_fields_come_from_the_generation_config():
    config = {"temperature": 0.3, "top_p": 0.8, "top_k": 5, "max_new_tokens": 7, "eos_token_id": [2, 3]}
    assert complete(config, seed=1) == SamplingParams(7, 0.3, 0.8, 5, 1, frozenset({2, 3}))
    asked = {"temperature": 0, "top_p": 1, "top_k": -1, "max_tokens": 9, "seed": 0, "ignore_eos": True}
    assert complete(config, **asked) == SamplingParams(9)
    assert complete({}, seed=1) == SamplingParams(60, 1.0, seed=1, stop_token_ids=frozenset({9}))
    assert complete({"do_sample": False, "temperature": 0.6}).temperature == 0
    assert complete({}).seed != complete({}).seed


@pytest.mark.parametrize(
    "asked",
    [
        {"max_tokens": 0},
        {"min_tokens": 61},
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 0},
        {"top_p": 1.5},
        {"top_k": -2},
        {"logit_bias": {10: 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: math.nan}},
    ],
)
def test_a_bad_value_is_refused_by_name(asked):
    with pytest.raises(InvalidRequest) as refusal:
        complete({}, **asked)
    assert [refusal.value.param] == list(asked)


def test_max_tokens_is_a_ceiling_and_min_tokens_follows_it():
    assert complete({}, max_tokens=64_000).max_tokens == 60
    assert complete({}, max_tokens=64_000, min_tokens=5).min_tokens == 5
    assert complete({}, max_tokens=64_000, min_tokens=1000).min_tokens == 60
    with pytest.raises(InvalidRequest, match="min_tokens"):
        complete({}, max_tokens=1000, min_tokens=1001)


def test_a_bad_generation_config_stops_the_start():
    with pytest.raises(StartupError, match="top_p"):
        complete({"top_p": 7})
