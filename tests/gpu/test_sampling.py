"""Sampling a batch on the device against sampling each row on the host."""

import random

import pytest
import torch

from triptych.core.errors import InternalError
from triptych.core.sampling import SamplingParams, TimestampRule, TokenRule
from triptych.decoder.execution.device_sampler import sample_on_device
from triptych.decoder.execution.sampler import Sampler, sample_on_host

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
    "logprobs": [0, 3],
    "no_speech_token_id": [11],
    "timestamps": [TimestampRule(1, 30, 40, 3)],
    "rules": [(TokenRule(0, 9, (4, 5)), TokenRule(0, 1, (5, 6, 7), pick_best=True))],
}


def test_any_mixture_of_settings_gives_the_hosts_tokens(gpu):
    rng = random.Random(0)
    mixtures = [
        {name: rng.choice(each) for name, each in CHOICES.items() if rng.random() < 0.45} for _ in range(80)
    ]
    all_params = [
        SamplingParams(9, seed=seed, stop_token_ids=frozenset({1, 2}), **each)
        for seed, each in enumerate(mixtures)
    ]
    ours, theirs = ([Sampler(params, (3, 8, 8)) for params in all_params] for _ in range(2))
    for _ in range(8):
        logits = 2 * torch.randn(len(ours), 50)
        actual, expected = sample_on_device(ours, logits.to("cuda")), sample_on_host(theirs, logits.numpy())
        for (token, logprobs), (their_token, their_logprobs) in zip(actual, expected, strict=True):
            assert (token, bool(logprobs)) == (their_token, bool(their_logprobs))
            if logprobs:
                # Banned tokens tie.
                count = sum(each > -9999 for each in logprobs.top)
                assert logprobs.top_token_ids[:count] == their_logprobs.top_token_ids[:count]
                values = [(each.chosen, each.no_speech, *each.top) for each in (logprobs, their_logprobs)]
                assert values[0] == pytest.approx(values[1], abs=1e-5)


class Broken:
    def constrain(self, *_):
        raise InternalError("the grammar broke")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_row_or_grammar_fails_alone(gpu, bad):
    params = SamplingParams(1, temperature=1, top_p=0.1, logprobs=1)
    logits = torch.tensor([[0, bad, 1], [0, 5, 1], [0, 5, 1]]).to("cuda")
    first, second, third = sample_on_device(
        [Sampler(params), Sampler(params), Sampler(params, (), Broken())], logits
    )
    assert ("not finite" in first.message, second[0], third.message) == (True, 1, "the grammar broke")
