"""A NaN or an infinity ends its own request, and reaches no other through a batch or the KV cache."""

from dataclasses import replace

import pytest
import torch

from support.engines import Request, run_requests
from support.in_process import Stages
from triptych.core.errors import InternalError
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.decoder.execution.embeddings import MediaEmbeddings
from triptych.decoder.scheduling.request import EngineRequest
from triptych.kernels.reference import ReferenceKernels

START = tuple(range(100, 170))
PICTURE = MediaSpan("picture", len(START), 4)
BAD_TOKEN = 4242
PARAMS = SamplingParams(4, logprobs=0)
INNOCENT = Request(Prompt((*START, 5, 6)), PARAMS)


@pytest.fixture(scope="module", params=["cpu", "cpu-fp8", "reference", "reference-fp8"])
def stages(request, tiny_idefics3, cpu_kernels):
    """A model whose embedding of BAD_TOKEN is NaN."""
    kernels = cpu_kernels if request.param.startswith("cpu") else ReferenceKernels()
    stages = Stages(tiny_idefics3, kernels, kv_cache_dtype="fp8" if "fp8" in request.param else "auto")
    embed = stages.model.embed_tokens

    def embed_tokens(token_ids, positions, out):
        embed(token_ids, positions, out)
        out[token_ids == BAD_TOKEN] = torch.nan

    stages.model.embed_tokens = embed_tokens
    return stages


@pytest.fixture(scope="module")
def float16_stages(tiny_idefics3):
    return Stages(tiny_idefics3, ReferenceKernels(torch.float16))


def picture_request(embeddings):
    return Request(Prompt((*START, *[9] * 304), (PICTURE,)), PARAMS, (embeddings,))


def assert_innocent_is_unharmed(stages, engine):
    [expected] = run_requests(stages.engine(), [INNOCENT])
    [result] = run_requests(engine, [INNOCENT])
    assert (result.error, result.cached_tokens) == (None, 0)
    assert result.tokens == expected.tokens


@pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf, 1e5])
@pytest.mark.parametrize("use", list(SpanUse))
def test_embeddings_that_are_not_finite_in_the_models_dtype_are_refused(float16_stages, use, number):
    held = MediaEmbeddings(float16_stages.model, Prompt((1,) * 4, (MediaSpan("a", 0, 4, use),)))
    embeddings = torch.zeros(4, float16_stages.model.hidden_size)
    embeddings[2, 7] = number
    with pytest.raises(InternalError, match="span 0 are not finite"):
        held.add(0, embeddings)
    assert not held.by_span


def test_a_picture_of_nans_does_not_fail_text_with_the_same_start(stages):
    engine = stages.engine(max_num_batched_tokens=256)
    engine.add_request(EngineRequest(-1, picture_request(None).prompt, PARAMS))
    engine.schedule()
    with pytest.raises(InternalError, match="not finite"):
        engine.add_embeddings(-1, 0, torch.full((4, stages.model.hidden_size), torch.nan))
    engine.abort_request(-1)
    assert_innocent_is_unharmed(stages, engine)


def test_finite_embeddings_that_overflow_inside_the_model_leave_no_block(tiny_idefics3):
    stages = Stages(tiny_idefics3, ReferenceKernels(torch.float16))
    # The first layer then adds enough to take the largest float16 to infinity.
    stages.model.transformer.layers[0].mlp.down_proj.weight.mul_(1e3)
    engine = stages.engine(max_num_batched_tokens=256)
    embeddings = torch.full((4, stages.model.hidden_size), torch.finfo(torch.float16).max)
    [result] = run_requests(engine, [picture_request(embeddings)])
    assert "hidden states are not finite" in str(result.error)
    assert_innocent_is_unharmed(stages, engine)


def test_a_nan_in_a_chunk_that_samples_nothing_is_caught_before_the_caller_can_hang_up(stages):
    engine = stages.engine(max_num_batched_tokens=256)
    engine.add_request(EngineRequest(-1, Prompt((*START, BAD_TOKEN, *[9] * 300)), PARAMS))
    errors = engine.execute(engine.schedule()).errors
    engine.abort_request(-1)
    assert_innocent_is_unharmed(stages, engine)
    assert "hidden states are not finite" in str(errors[-1])


@pytest.mark.parametrize("forces_bad_output", [False, True])
def test_a_failed_request_takes_back_the_blocks_that_it_computed_but_not_those_that_it_hit(
    stages, forces_bad_output
):
    engine = stages.engine(max_num_batched_tokens=64)
    run_requests(engine, [INNOCENT])
    good = Request(Prompt((*START, *[9] * 130)), PARAMS)
    if forces_bad_output:
        bad = replace(good, sampling=replace(PARAMS, logit_bias={BAD_TOKEN: 100}))
    else:
        bad = replace(good, prompt=Prompt((*good.prompt.token_ids, BAD_TOKEN)))
    [failed] = run_requests(engine, [bad])
    [result] = run_requests(engine, [good])
    assert "not finite" in str(failed.error)
    assert (result.error, result.cached_tokens) == (None, 64)


def test_nans_reach_neither_neighbours_in_the_batch_nor_the_next_users_of_their_blocks(stages):
    neighbours = [Request(Prompt(START[:length]), PARAMS) for length in (3, 69)]
    expected = [result.tokens for result in run_requests(stages.engine(), neighbours)]
    engine = stages.engine(enable_prefix_caching=False)
    bad = Request(Prompt((BAD_TOKEN,) * 67), PARAMS)
    first, failed, last = run_requests(engine, [neighbours[0], bad, neighbours[1]])
    assert ([first.tokens, last.tokens], type(failed.error)) == (expected, InternalError)
    run_requests(engine, [replace(bad, prompt=Prompt((BAD_TOKEN,) * 256))])
    assert [result.tokens for result in run_requests(engine, neighbours)] == expected
