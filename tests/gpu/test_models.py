"""Small random models through the whole GPU back end, against the reference one."""

import shutil
from dataclasses import replace

import pytest
import torch

from support import fake_flash_attn, quantizing, qwen3_5
from support.engines import Request, run_requests
from support.gpu_models import TEXT, save
from support.models import edit_json
from triptych.core.errors import StartupError
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.sizes import GIB, MIB
from triptych.decoder.loading import load_engine
from triptych.decoder.scheduling.request import OutputKind, PromptOutput
from triptych.models.registry import open_family

pytestmark = [
    # Triton's interpreter takes seconds for each step.
    pytest.mark.slow,
    # Padding tokens compute on whatever their memory holds.
    pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered"),
]


def engine_for(folder, device, **changes):
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**20}
    # A longer context has more graphs, which the interpreter is slow to capture.
    limits["max_model_len"] = 128
    choices = {"device": device, "dtype": "float32", "kernels": "auto" if device == "cuda" else "reference"}
    settings = Settings(str(folder), gpu_memory_utilization=0.5, **limits | choices | changes)
    return load_engine(open_family(settings), settings)


def make_requests(folder, count=3):
    """Requests with random tokens, and random embeddings for their media."""
    spec = open_family(Settings(str(folder))).language_model
    requests = []
    for seed, length in enumerate((27, 3, 9)[:count]):
        spans = ()
        if spec.num_encoder_tokens:
            spans = (MediaSpan(str(seed), 0, 40, SpanUse.CROSS_ATTEND),)
        elif length > 7:
            is_bidirectional = bool(spec.max_bidirectional_tokens)
            spans = (MediaSpan(str(seed), 1, 6, grid_width=3, is_bidirectional=is_bidirectional),)
        prompt = Prompt(tuple(torch.randint(288, (length,)).tolist()), spans)
        embeddings = [torch.randn(span.num_embeds, spec.media_width) for span in spans]
        requests.append(Request(prompt, SamplingParams(3, temperature=seed / 2, logprobs=1), embeddings))
    return requests


def assert_same_answers(actual, expected, tolerance=1e-3):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.error, ours.tokens) == (None, theirs.tokens)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=tolerance)


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3_vl",
        "qwen3_5_moe",
        "glm_ocr",
        "aria",
        "deepseek",
        "gemma3",
        "gemma4_e2b",
        "gemma4_a4b",
        "whisper",
        "qwen3",
        "voxtral",
    ],
)
def test_a_language_model_gives_the_references_tokens(gpu, folders, name):
    requests = make_requests(folders[name])
    expected = run_requests(engine_for(folders[name], "cpu"), requests)
    # The interpreter is slow to capture.
    engine = engine_for(
        folders[name], "cuda", enforce_eager=bool(gpu) and name not in ("qwen3_vl", "whisper", "voxtral")
    )
    assert_same_answers(run_requests(engine, requests), expected)


@pytest.mark.parametrize("name", ["qwen3", "whisper"])
def test_in_float16(attention, folders, name):
    requests = [
        replace(request, sampling=SamplingParams(3, logprobs=1)) for request in make_requests(folders[name])
    ]
    expected = run_requests(engine_for(folders[name], "cpu"), requests)
    assert_same_answers(
        run_requests(engine_for(folders[name], "cuda", dtype="float16"), requests), expected, 0.02
    )


def test_with_fp8_weights_and_cache(gpu, folders, tmp_path):
    folder, _ = quantizing.quantize(folders["qwen3"], tmp_path, "fp8-blocks")
    requests = make_requests(folder)
    on_gpu = engine_for(folder, "cuda", kv_cache_dtype="fp8", enforce_eager=bool(gpu))
    on_cpu = engine_for(folder, "cpu", kv_cache_dtype="fp8")
    assert_same_answers(run_requests(on_gpu, requests), run_requests(on_cpu, requests))


@pytest.mark.triton
def test_with_activation_order_and_projections_that_are_not_quantized(fake_gpu, folders, tmp_path):
    """A real GPU's machine may lack the library that writes this checkpoint."""
    folder, _ = quantizing.quantize(folders["qwen3"], tmp_path, "gptq-act-order", skip="k_proj|up_proj")
    requests = make_requests(folder, count=2)[1:]
    on_gpu = engine_for(folder, "cuda", enforce_eager=True)
    assert_same_answers(run_requests(on_gpu, requests), run_requests(engine_for(folder, "cpu"), requests))


def test_a_padded_graph_gives_the_ordinary_steps_result(gpu, folders):
    """Three requests decode in the graph for four. The second round finds the first's blocks as they were."""
    requests = make_requests(folders["qwen3"]) * 2
    eager, graphed = (engine_for(folders["qwen3"], "cuda", enforce_eager=each) for each in (True, False))
    expected = run_requests(eager, requests[:3]) + run_requests(eager, requests[3:])
    replays = gpu and gpu.replays
    assert_same_answers(
        actual := run_requests(graphed, requests[:3]) + run_requests(graphed, requests[3:]), expected, 1e-5
    )
    assert actual[3].cached_tokens == 16
    assert not gpu or gpu.replays > replays


def test_a_sequence_moves_to_a_wider_graph_as_it_grows(attention, gpu, folders, monkeypatch):
    limits = {"max_model_len": 4096, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 2**22}
    limits["max_num_seqs"] = 2
    requests = [Request(Prompt(tuple(torch.randint(288, (511,)).tolist())), SamplingParams(3, logprobs=1))]
    expected = run_requests(engine_for(folders["qwen3"], "cpu", **limits), requests)
    engine = engine_for(folders["qwen3"], "cuda", dtype="float16", **limits)
    fake_flash_attn.launch_sizes.clear()
    assert_same_answers(run_requests(engine, requests), expected, 0.02)
    if gpu and attention == "flash":
        # Each is (sequences, the longest query, blocks). The context has 16 blocks.
        assert fake_flash_attn.launch_sizes == [(1, 511, 2), (1, 1, 2), (1, 1, 8)]


def test_speculation_and_prompt_logprobs(gpu, folders):
    few_tokens = dict.fromkeys(range(10, 12), 30.0)
    requests = [
        Request(Prompt((10, 11, 10, 10, 11, 11) * 2), SamplingParams(6, logit_bias=few_tokens, logprobs=1))
    ]
    scored = PromptOutput(OutputKind.SCORE, range(3))
    requests.append(Request(Prompt((5, 6, 7, 8)), SamplingParams(1, logprobs=1), (), scored))
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    engine = engine_for(folders["qwen3"], "cuda", speculative_config=speculation, enforce_eager=bool(gpu))
    actual = run_requests(engine, requests)
    expected = run_requests(engine_for(folders["qwen3"], "cpu"), requests)
    assert_same_answers(actual, expected)
    assert engine.scheduler.speculator.stats.num_accepted_tokens
    assert actual[1].prompt_logprobs == pytest.approx(expected[1].prompt_logprobs, abs=1e-3)


def test_pooling_in_the_decoder(gpu, folders):
    pooled = PromptOutput(OutputKind.POOL, range(29, 30))
    requests = [Request(Prompt(tuple(range(30))), SamplingParams(0), (), pooled)]
    [actual], [expected] = (
        run_requests(engine_for(folders["qwen3"], device, runner="pooling"), requests)
        for device in ("cuda", "cpu")
    )
    assert len(expected.prompt_output) == TEXT["hidden_size"]
    assert actual.prompt_output == pytest.approx(expected.prompt_output, abs=1e-4)


def test_recurrent_states_survive_padded_graphs_and_are_saved_and_restored(gpu, tmp_path):
    """Three requests decode in the graph for four. The first is then resumed from the state that it saved."""
    folder = qwen3_5.save(tmp_path, num_hidden_layers=2, full_attention_interval=2)
    prompts = [Prompt(tuple(torch.randint(288, (length,)).tolist())) for length in (32, 2, 2)]
    requests = [Request(prompt, SamplingParams(4, logprobs=1)) for prompt in prompts]
    expected = run_requests(engine_for(folder, "cpu", enable_prefix_caching=False), requests)
    engine = engine_for(folder, "cuda")
    if gpu:
        gpu.replays = gpu.unpinned_copies = 0
    actual = run_requests(engine, requests) + run_requests(engine, requests[:1])
    assert_same_answers(actual, [*expected, expected[0]])
    assert actual[-1].cached_tokens == 16
    assert not gpu or (gpu.replays and not gpu.unpinned_copies)


@pytest.mark.triton
@pytest.mark.parametrize("name", ["qwen2_5", "deepseek"])
def test_a_decode_step_waits_once_and_copies_only_from_pinned_memory(fake_gpu, folders, name):
    engine = engine_for(folders[name], "cuda", max_num_seqs=1)
    requests = make_requests(folders[name], 1)
    fake_gpu.waits = fake_gpu.unpinned_copies = 0
    [result] = run_requests(engine, requests)
    # Each of the prompt's two chunks also waits to learn whether its hidden states are finite.
    assert (fake_gpu.waits, fake_gpu.unpinned_copies) == (len(result.tokens) + 2, 0) == (5, 0)


@pytest.mark.triton
def test_a_step_that_runs_out_of_memory_is_halved_and_at_worst_fails_one_request(fake_gpu, tmp_path):
    # Two layers, since the last one's MLP takes only the sampled tokens.
    folder = save("Qwen3", tmp_path, **TEXT | {"num_hidden_layers": 2}, head_dim=16)
    engine = engine_for(folder, "cuda", enforce_eager=True)
    requests = make_requests(folder)
    expected = run_requests(engine_for(folder, "cpu"), requests)
    # Room for the MLP's sums of nine rows.
    fake_gpu.largest_tensor = 9 * 160 * 4
    long, *others = run_requests(engine, requests)
    assert "out of memory" in long.error.message
    assert_same_answers(others, expected[1:])


@pytest.mark.triton
def test_the_kv_cache_takes_what_the_largest_step_leaves_of_the_share(fake_gpu, folders, monkeypatch):
    def cache_mib(peak, free=24 * GIB):
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: peak)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 24 * GIB))
        engine = engine_for(folders["qwen3"], "cuda", kv_cache_memory_bytes=None, enforce_eager=True)
        return engine.scheduler.config.num_blocks * 16 * 2 * 2 * 16 * 4 // MIB

    # Half the card, less the context and the slack.
    assert cache_mib(10 * GIB) == 2048 - 768 - 512
    assert cache_mib(10 * GIB, free=11 * GIB) == 1024 - 512
    with pytest.raises(StartupError, match="left for a KV cache"):
        cache_mib(11 * GIB)


@pytest.mark.parametrize(("declared", "chosen"), [("float16", "float16"), ("float32", "bfloat16")])
def test_auto_is_the_checkpoints_16_bit_type_on_a_gpu(folders, tmp_path, declared, chosen):
    edit_json(shutil.copytree(folders["qwen3"], tmp_path / "copy") / "config.json", dtype=declared)
    family = open_family(Settings(str(tmp_path / "copy")))
    assert [family.dtype(Settings(device=each)) for each in ("cpu", "cuda")] == ["float32", chosen]
