"""Small random models through the whole GPU back end, against the reference one."""

import shutil
from dataclasses import replace

import pytest
import torch

from support import quantizing
from support.engines import run_orders
from support.gpu_models import SAVERS
from support.models import edit_json
from triptych.core.errors import StartupError
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.sizes import GIB, MIB
from triptych.decoder.execution.runner import Order
from triptych.decoder.loading import load_engine
from triptych.models.registry import open_family

# Padding rows compute on whatever their memory holds.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save(tmp_path_factory.mktemp(name)) for name, save in SAVERS.items()}


def engine_for(folder, device, **changes):
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**20}
    choices = {"device": device, "dtype": "float32", "kernels": "auto" if device == "cuda" else "reference"}
    settings = Settings(str(folder), gpu_memory_utilization=0.5, **limits | choices | changes)
    return load_engine(open_family(settings), settings)


def orders(folder, count=3):
    """With random embeddings for their media."""
    text, made = open_family(Settings(str(folder))).text, []
    for seed, length in enumerate((27, 3, 9)[:count]):
        spans = (MediaSpan(str(seed), 1, 6, SpanUse.REPLACE, grid_width=3),) if length > 7 else ()
        spans = (MediaSpan(str(seed), 0, 40, SpanUse.CROSS_ATTEND),) if text.cross_length else spans
        prompt = Prompt(tuple(torch.randint(288, (length,)).tolist()), spans)
        media = [torch.randn(span.num_embeds, text.hidden) for span in spans]
        made.append((Order(prompt, SamplingParams(3, temperature=seed / 2, logprobs=1)), media))
    return made


def assert_same_answers(actual, expected, tolerance=1e-3):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.error, ours.tokens) == (None, theirs.tokens)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=tolerance)


@pytest.mark.parametrize("name", ["qwen2_5", "aria", "deepseek", "whisper", "qwen3", "voxtral"])
def test_a_language_model_gives_the_references_tokens(gpu, folders, name):
    asked = orders(folders[name])
    expected = run_orders(engine_for(folders[name], "cpu"), asked)
    # The interpreter is slow to capture.
    engine = engine_for(folders[name], "cuda", enforce_eager=bool(gpu) and name not in ("whisper", "voxtral"))
    assert_same_answers(run_orders(engine, asked), expected)


@pytest.mark.parametrize("name", ["qwen3", "whisper"])
def test_in_float16(attention, folders, name):
    asked = [
        (replace(order, sampling=SamplingParams(3, logprobs=1)), media)
        for order, media in orders(folders[name])
    ]
    expected = run_orders(engine_for(folders[name], "cpu"), asked)
    assert_same_answers(run_orders(engine_for(folders[name], "cuda", dtype="float16"), asked), expected, 0.02)


def test_with_fp8_weights_and_cache(gpu, folders, tmp_path):
    folder, _ = quantizing.quantize(folders["qwen3"], tmp_path, "fp8-blocks")
    asked, engines = (
        orders(folder),
        [engine_for(folder, each, kv_cache_dtype="fp8", enforce_eager=bool(gpu)) for each in ("cuda", "cpu")],
    )
    assert_same_answers(*(run_orders(engine, asked) for engine in engines))


def test_a_padded_graph_gives_the_ordinary_steps_result(gpu, folders):
    """Three requests decode in the graph for four. The second round finds the first's blocks as they were."""
    asked = orders(folders["qwen3"]) * 2
    eager, graphed = (engine_for(folders["qwen3"], "cuda", enforce_eager=each) for each in (True, False))
    expected = run_orders(eager, asked[:3]) + run_orders(eager, asked[3:])
    replays = gpu and gpu.replays
    assert_same_answers(
        actual := run_orders(graphed, asked[:3]) + run_orders(graphed, asked[3:]), expected, 1e-5
    )
    assert actual[3].cached_tokens == 16
    assert not gpu or gpu.replays > replays


@pytest.mark.triton
@pytest.mark.parametrize("name", ["qwen2_5", "deepseek"])
def test_a_step_waits_once_and_copies_only_from_pinned_memory(pretend, folders, name):
    engine, asked = engine_for(folders[name], "cuda", max_num_seqs=1), orders(folders[name], 1)
    pretend.waits = pretend.unpinned_copies = 0
    [outcome] = run_orders(engine, asked)
    assert (pretend.waits, pretend.unpinned_copies) == (len(outcome.tokens), 0) == (3, 0)


@pytest.mark.triton
def test_a_step_that_runs_out_of_memory_is_halved_and_at_worst_fails_one_request(pretend, folders):
    engine, asked = engine_for(folders["qwen3"], "cuda", enforce_eager=True), orders(folders["qwen3"])
    expected = run_orders(engine_for(folders["qwen3"], "cpu"), asked)
    # Room for the MLP's sums of nine rows.
    pretend.largest_tensor = 9 * 160 * 4
    long, *others = run_orders(engine, asked)
    assert "out of memory" in long.error.message
    assert_same_answers(others, expected[1:])


@pytest.mark.triton
def test_the_kv_cache_takes_what_the_largest_step_leaves_of_the_share(pretend, folders, monkeypatch):
    def cache_mib(peak, free=24 * GIB):
        monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: peak)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 24 * GIB))
        engine = engine_for(folders["qwen3"], "cuda", kv_cache_memory_bytes=None, enforce_eager=True)
        return engine.scheduler.capacity.blocks * 16 * 2 * 2 * 16 * 4 // MIB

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
