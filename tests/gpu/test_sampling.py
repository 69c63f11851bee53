"""Sampling a batch on the GPU against sampling each row on the CPU."""

import random
from dataclasses import replace

import pytest
import torch

from triptych.core.errors import InternalError
from triptych.core.sampling import SamplingParams, ThinkingBudget, TimestampRule, TokenRule
from triptych.decoder.execution.gpu_sampler import sample_on_gpu
from triptych.decoder.execution.logits_processors import SamplingContext
from triptych.decoder.execution.sampler import SamplingState, sample_on_cpu

CHOICES = {
    "temperature": [0.5, 1, 1e300],
    "top_k": [1, 7, 1000],
    "top_p": [1e-9, 0.6],
    "min_p": [0.2],
    "logit_bias": [{3: 4.0, 9: -2.0}],
    "repetition_penalty": [1.7],
    "presence_penalty": [-1.5],
    "frequency_penalty": [1.0],
    "min_tokens": [4],
    "bad_words": [((9,), (3, 3), (8, 3, 12))],
    "thinking_budget": [ThinkingBudget(3, end_token_id=20)],
    "logprobs": [0, 3],
    "no_speech_token_id": [11],
    "timestamps": [TimestampRule(1, 30, 40, 3)],
    "rules": [(TokenRule(0, 9, (4, 5)), TokenRule(0, 1, (5, 6, 7), pick_best=True))],
}


def test_any_mixture_of_settings_gives_the_cpus_tokens(gpu):
    rng = random.Random(0)
    mixtures = [
        {name: rng.choice(each) for name, each in CHOICES.items() if rng.random() < 0.45} for _ in range(80)
    ]
    all_params = [
        SamplingParams(9, seed=seed, stop_token_ids=frozenset({1, 2}), **each)
        for seed, each in enumerate(mixtures)
    ]
    states = [SamplingState(SamplingContext(params, (3, 8, 8))) for params in all_params]
    for _ in range(8):
        logits = 2 * torch.randn(len(states), 50)
        on_gpu = sample_on_gpu(states, logits.to("cuda", copy=True))
        on_cpu = sample_on_cpu(states, logits)
        for state, actual, expected in zip(states, on_gpu, on_cpu, strict=True):
            assert actual.token_id == expected.token_id
            assert_same_logprobs(actual.logprobs, expected.logprobs)
            state.advance(actual.token_id)


def assert_same_logprobs(actual, expected):
    assert bool(actual) == bool(expected)
    if expected:
        # Banned tokens tie, so their order is not compared.
        num_allowed = sum(logprob > -9999 for logprob in actual.top)
        assert actual.top_token_ids[:num_allowed] == expected.top_token_ids[:num_allowed]
        values = (actual.chosen, actual.no_speech, *actual.top)
        assert values == pytest.approx((expected.chosen, expected.no_speech, *expected.top), abs=1e-5)


class BrokenGrammar:
    def banned_tokens(self, *_):
        raise InternalError("the grammar broke")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(("sample", "device"), [(sample_on_cpu, "cpu"), (sample_on_gpu, "cuda")])
def test_a_broken_row_or_grammar_fails_alone(gpu, bad, sample, device):
    params = SamplingParams(1, temperature=1, top_p=0.1, logprobs=1)
    plain = SamplingContext(params)
    broken = SamplingContext(replace(params, grammar="any"), grammar=BrokenGrammar())
    logits = torch.tensor([[0, bad, 1], [0, 5, 1], [0, 5, 1]]).to(device)
    first, second, third = sample([SamplingState(context) for context in (plain, plain, broken)], logits)
    assert "not finite" in first.message
    assert second.token_id == 1
    assert third.message == "the grammar broke"
