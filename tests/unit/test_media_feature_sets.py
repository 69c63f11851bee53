"""A family's language model can split embeddings that hold several feature sets."""

from dataclasses import replace

import torch

from support.engines import Request, run_requests
from support.in_process import Stages
from triptych.core.prompt import MediaSpan, Prompt
from triptych.core.sampling import SamplingParams
from triptych.models.layers.language_model import LanguageModel


class SummingModel(LanguageModel):
    def merge_media_embeddings(self, inputs_embeds, token_indices, embeddings):
        first, second = embeddings.chunk(2, dim=1)
        inputs_embeds[token_indices] = first + second


def image_request(key, embeddings):
    prompt = Prompt(tuple(range(100, 120)), (MediaSpan(key, 3, len(embeddings)),))
    return Request(prompt, SamplingParams(4, logprobs=0), (embeddings,))


def test_two_feature_sets_reach_the_family_in_any_chunk_and_batch(tiny_idefics3, cpu_kernels):
    plain = Stages(tiny_idefics3, cpu_kernels)
    summing = Stages(tiny_idefics3, cpu_kernels)
    spec = replace(summing.family.language_model, num_media_feature_sets=2)
    summing.family = replace(
        summing.family, language_model=spec, language_model_class=f"{__name__}:SummingModel"
    )
    features = {key: torch.randn(10, 2, plain.model.hidden_size) for key in "ab"}

    summed = [image_request(key, each.sum(dim=1)) for key, each in features.items()]
    expected = run_requests(plain.engine(), summed)
    side_by_side = [image_request(key, each.flatten(1)) for key, each in features.items()]
    results = run_requests(summing.engine(max_num_batched_tokens=7), side_by_side)
    assert [each.logprobs for each in results] == [each.logprobs for each in expected]
    assert expected[0].logprobs != expected[1].logprobs
