"""N-gram speculation changes no token and no log-probability, whatever else the engine is doing."""

import random
from dataclasses import replace

import pytest

from support import image_files
from support.engines import Request, preempting
from support.in_process import Stages
from triptych.client import image, message
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.settings.speculative_config import NgramConfig
from triptych.models.planning.speculation import speculation_note
from triptych.models.registry import open_family

# Where a step's overhead is so large, nearly every guess is verified.
EAGER = {"speculation": NgramConfig(4, 1, 3), "step_overhead_tokens": 1000}
TOKEN_IDS = range(10, 14)
FEW_TOKENS = dict.fromkeys(TOKEN_IDS, 30.0)
"""A bias under which a random model keeps to four tokens, so that some guesses are right."""


@pytest.fixture(scope="module")
def stages(tiny_llama, cpu_kernels):
    return Stages(tiny_llama, cpu_kernels)


def answers(results):
    return [(result.error, result.tokens, result.logprobs) for result in results]


def assert_some_drafts_were_right_and_some_wrong(engine):
    stats = engine.scheduler.speculator.stats
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


def random_request(rng):
    params = SamplingParams(
        max_tokens=rng.randint(1, 40),
        temperature=rng.choice([0, 0.3, 1]),
        seed=rng.randrange(99),
        top_k=rng.choice([0, 2]),
        repetition_penalty=rng.choice([1, 1.1]),
        frequency_penalty=rng.choice([0, 0.1]),
        logit_bias=FEW_TOKENS,
        logprobs=1,
        stop_token_ids=rng.choice([(), (rng.choice(TOKEN_IDS),)]),
    )
    params = replace(params, min_tokens=rng.randint(0, params.max_tokens))
    return Request(Prompt(tuple(rng.choices(TOKEN_IDS, k=rng.randint(1, 70)))), params)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]
)
def test_random_requests_under_random_limits(stages, seed):
    rng = random.Random(seed)
    requests = [random_request(rng) for _ in range(8)]
    # The context ends within some answers.
    expected = answers(stages.run(requests, stages.engine(max_model_len=80)))
    engine = stages.engine(
        max_model_len=80,
        max_num_seqs=rng.choice([1, 3, 8]),
        max_num_batched_tokens=rng.choice([13, 64]),
        num_blocks=rng.choice([128, 1024]) // stages.block_size,
        **EAGER,
    )
    assert answers(stages.run(requests, engine, before_step=preempting(engine, every=7))) == expected
    assert_some_drafts_were_right_and_some_wrong(engine)


def test_a_request_resumes_after_any_token(stages):
    params = SamplingParams(24, temperature=0.5, frequency_penalty=0.1, logit_bias=FEW_TOKENS, logprobs=1)
    prompt = Prompt(tuple(TOKEN_IDS) * 3)
    [whole] = stages.run([Request(prompt, params)])
    cuts = range(1, 24, 3)
    requests = [Request(replace(prompt, resumed_token_ids=tuple(whole.tokens[:cut])), params) for cut in cuts]
    engine = stages.engine(**EAGER)
    expected = [(None, whole.tokens[cut:], whole.logprobs[cut:]) for cut in cuts]
    assert answers(stages.run(requests, engine)) == expected
    assert_some_drafts_were_right_and_some_wrong(engine)


def assert_drafts_change_nothing(stages, request):
    """Runs a request with three seeds, and then again from the blocks that those runs cached."""
    params = replace(request.sampling, max_tokens=70, temperature=1, logit_bias=FEW_TOKENS, logprobs=1)
    requests = [replace(request, sampling=replace(params, seed=seed)) for seed in range(3)]
    results = stages.run(requests)
    engine = stages.engine(**EAGER)
    assert answers(stages.run(requests, engine, before_step=preempting(engine, every=19))) == answers(results)
    assert_some_drafts_were_right_and_some_wrong(engine)

    resumed = replace(request.prompt, resumed_token_ids=tuple(results[0].tokens[:-1]))
    [last] = stages.run([replace(requests[0], prompt=resumed)], engine)
    assert last.logprobs == results[0].logprobs[-1:]


# Gemma has sliding windows and bidirectional spans, Qwen M-RoPE, DeepSeek MLA and experts.
@pytest.mark.parametrize(
    "name",
    [
        "gemma3",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gemma4_e2b", "qwen3_vl", "deepseek", "llava")
        ),
    ],
)
def test_pictures(folders, cpu_kernels, name):
    stages = Stages(folders[name], cpu_kernels)
    turns = [message("user", image(image_files.noise(0, (150, 90))), "Why?")]
    assert_drafts_change_nothing(stages, stages.chat(turns, 1, ignore_eos=True))


@pytest.mark.slow
def test_cross_attention(tiny_whisper, cpu_kernels, spoken):
    stages = Stages(tiny_whisper, cpu_kernels)
    assert_drafts_change_nothing(stages, stages.transcription(spoken, "en", 1))


def test_what_does_not_apply_gets_a_note(tiny_llama, tiny_voxtral, folders):
    def note(folder, **options):
        settings = Settings(str(folder), speculative_config={"num_speculative_tokens": 2} | options)
        return speculation_note(open_family(settings), settings)

    assert note(tiny_llama, method="ngram") is None
    assert "ignored: the only method here is ngram, not mtp" in note(tiny_llama, method="mtp")
    assert "not a draft model" in note(tiny_llama, model="some/small-model")
    assert "ignored: enforce_eager" in note(tiny_llama, method="ngram", enforce_eager=True)
    assert "recurrent state" in note(folders["qwen3_5"], method="ngram")
    assert "its own audio" in note(tiny_voxtral, method="ngram")
