"""A step's outputs besides one sampled token: verified drafts, and scored and pooled prompt positions."""

import random
from unittest import mock

import pytest
import torch
import transformers

from support.engines import Request, preempting
from support.in_process import Stages
from triptych.core.errors import InvalidRequest
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.decoder.scheduling.request import OutputKind, PromptOutput

PROMPT = Prompt(tuple(random.Random(0).choices(range(49152), k=150)))
NO_SAMPLING = SamplingParams(max_tokens=0)


@pytest.fixture(scope="module")
def stages(tiny_llama, cpu_kernels):
    return Stages(tiny_llama, cpu_kernels)


@pytest.fixture(scope="module")
def oracle_output(tiny_llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([PROMPT.token_ids]), output_hidden_states=True)


def test_only_the_sampled_token_passes_the_last_mlp(tiny_llama, cpu_kernels, oracle_output):
    stages = Stages(tiny_llama, cpu_kernels)
    mlp = stages.model.transformer.layers[-1].mlp
    with mock.patch.object(mlp, "forward", wraps=mlp.forward) as forward:
        [result] = stages.run([Request(PROMPT, SamplingParams(1, logprobs=1))])

    expected = oracle_output.logits[0, -1].log_softmax(0)
    assert [len(call.args[0]) for call in forward.call_args_list] == [1]
    assert result.logprobs == pytest.approx([expected.max().item()], abs=1e-4)


@pytest.mark.parametrize("accuracy", [0, 0.7, 1])
def test_drafts_change_no_token_and_right_ones_save_steps(stages, accuracy):
    settings = [
        {},
        {"temperature": 1, "seed": 3},
        {"temperature": 0.7, "frequency_penalty": 1, "min_tokens": 9},
    ]
    requests = [
        Request(Prompt(PROMPT.token_ids[: 50 + index]), SamplingParams(30, logprobs=1, **options))
        for index, options in enumerate(settings)
    ]
    expected = stages.run(requests)
    true_outputs = {
        len(each.prompt.token_ids): result.tokens for each, result in zip(requests, expected, strict=True)
    }
    engine = stages.engine()
    rng = random.Random(0)

    def propose_drafts():
        for request in engine.scheduler.running:
            prompt_len = len(request.prompt.token_ids)
            upcoming = true_outputs[prompt_len][request.num_tokens - prompt_len :][:4]
            draft = [token_id if rng.random() < accuracy else 5 for token_id in upcoming]
            engine.set_draft_tokens(request.request_id, draft)

    for actual, plain in zip(stages.run(requests, engine, before_step=propose_drafts), expected, strict=True):
        assert actual.tokens == plain.tokens
        assert actual.logprobs == plain.logprobs
        assert actual.num_outputs in {0: [30], 0.7: range(8, 25), 1: [7]}[accuracy]


def test_scored_positions_give_transformers_prompt_logprobs_beside_sampled_tokens(stages, oracle_output):
    request = Request(PROMPT, SamplingParams(4), prompt_output=PromptOutput(OutputKind.SCORE, range(3, 149)))
    logprobs = oracle_output.logits[0].log_softmax(dim=1)
    expected = logprobs[range(3, 149), PROMPT.token_ids[4:]]
    [result] = stages.run([request])
    torch.testing.assert_close(torch.tensor(result.prompt_logprobs), expected, atol=1e-4, rtol=0)
    assert result.tokens == stages.tokens([Request(PROMPT, SamplingParams(4))])[0]


@pytest.mark.parametrize("positions", [range(150), range(149, 150)], ids=["mean", "last"])
def test_pooled_positions_give_the_mean_of_transformers_hidden_states(stages, oracle_output, positions):
    [result] = stages.run(
        [Request(PROMPT, NO_SAMPLING, prompt_output=PromptOutput(OutputKind.POOL, positions))]
    )
    expected = oracle_output.hidden_states[-1][0, positions].mean(dim=0)
    torch.testing.assert_close(torch.tensor(result.prompt_output), expected, atol=1e-4, rtol=0)
    assert result.tokens == []


@pytest.mark.parametrize("kind", [OutputKind.SCORE, OutputKind.POOL])
def test_prompt_outputs_have_the_same_bits_through_chunks_cache_hits_and_preemption(stages, kind):
    request = Request(PROMPT, NO_SAMPLING, prompt_output=PromptOutput(kind, range(70, 149)))
    [alone] = stages.run([request])
    engine = stages.engine(max_num_batched_tokens=23)
    stages.run([request], engine)
    other = Request(Prompt((1, 2)), SamplingParams(5))
    _, result = stages.run([other, request], engine, before_step=preempting(engine, every=3))
    assert result.prompt_output == alone.prompt_output
    assert result.cached_tokens == 64
    assert engine.scheduler.num_preemptions


@pytest.mark.parametrize(
    ("kind", "positions"),
    [(OutputKind.SCORE, range(150)), (OutputKind.POOL, range(151)), (OutputKind.POOL, range(0))],
)
def test_positions_outside_the_prompt_are_refused(stages, kind, positions):
    with pytest.raises(InvalidRequest, match="positions must lie"):
        stages.run([Request(PROMPT, NO_SAMPLING, prompt_output=PromptOutput(kind, positions))])
