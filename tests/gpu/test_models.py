"""Small random models through the whole GPU back end, against the reference one."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from support import deepseek, families, quantizing
from support.engines import run_orders
from support.models import TINY_TEXT, edit_json, save_random
from triptych.core.errors import StartupError
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.core.sizes import GIB, MIB
from triptych.decoder.execution.runner import Order
from triptych.decoder.loading import load_engine
from triptych.encoder.loading import load_tower
from triptych.kernels.cuda.backend import CudaKernels
from triptych.kernels.reference import ReferenceKernels
from triptych.models.planning.memory_plan import gpu_plan
from triptych.models.registry import open_family
from triptych.models.towers.interface import TowerStreamState

# Padding rows compute on whatever their memory holds.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TINY_TEXT | {"vocab_size": 288, "num_hidden_layers": 1}


def save(name, folder, **fields):
    config = getattr(transformers, f"{name}Config")(**fields)
    kind = getattr(transformers, f"{name}ForConditionalGeneration", None) or getattr(
        transformers, f"{name}ForCausalLM"
    )
    save_random(kind, config, folder)
    (folder / "tekken.json").write_text('{"audio": {"transcription_delay_ms": 480, "frame_rate": 12.5}}')
    return folder


def save_whisper(folder):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 2)
    return save("Whisper", folder, d_model=32, vocab_size=288, max_source_positions=40, **halves, **tokens)


SAVERS = {
    "qwen2_5": lambda folder: families.save_qwen(folder, "2_5"),
    "aria": families.save_aria,
    "deepseek": deepseek.save,
    "whisper": save_whisper,
    "qwen3": lambda folder: save("Qwen3", folder, **TEXT, head_dim=16),
    "idefics3": lambda folder: save(
        "Idefics3",
        folder,
        text_config=TEXT | {"model_type": "llama"},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        pad_token_id=2,
    ),
    "voxtral": lambda folder: save(
        "VoxtralRealtime",
        folder,
        text_config=TEXT | {"head_dim": 16, "sliding_window": 20},
        audio_config=TOWER | {"head_dim": 16, "sliding_window": 10},
    ),
}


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


def assert_as_exact_as_torch(attention, compute):
    """flash-attn needs 16 bits, in which the error may be twice that of the reference back end."""
    exact, dtype = compute(ReferenceKernels()), torch.float32 if attention == "triton" else torch.float16
    errors = [(compute(each(dtype)).cpu() - exact).abs().max() for each in (CudaKernels, ReferenceKernels)]
    assert errors[0] < 1e-4 + 2 * errors[1]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen2_5", (1, 3, 84, 56)),
        ("aria", None),
        ("deepseek", None),
        ("idefics3", (2, 3, 32, 32)),
        ("whisper", None),
    ],
)
def test_a_tower_gives_the_references_embeddings(attention, folders, name, shape):
    family = open_family(Settings(str(folders[name])))
    tiles = torch.randn(shape or (1, *family.load_tower(ReferenceKernels(), 64).tile_shape))
    if name == "aria":
        tiles[:, 3, 50:] = tiles[:, 3, :, 70:] = 0
    assert_as_exact_as_torch(attention, lambda kernels: family.load_tower(kernels, 64).encode(tiles))


def test_streams_take_no_more_than_is_planned(attention, folders, monkeypatch):
    settings = Settings(str(folders["voxtral"]), device="cuda", dtype="float16")
    family, kernels, taken = open_family(settings), CudaKernels(torch.float16), []
    monkeypatch.setattr(
        kernels, "allocate_kv_cache", lambda spec, blocks: taken.append(blocks * kernels.block_bytes(spec))
    )
    family.load_stream_tower(kernels, 2048, settings.max_encoder_streams)
    assert taken[0] <= gpu_plan("encoder", family, settings)["--max-encoder-streams"]


def test_a_tower_of_streams(attention, folders):
    tiles, family = torch.randn(3, 3, 8, 128), open_family(Settings(str(folders["voxtral"])))

    def encode(kernels):
        tower, first, second = (
            family.load_stream_tower(kernels, 12, 6),
            TowerStreamState(5),
            TowerStreamState(2),
        )
        return torch.cat([tower.encode(each, [first, first, second]) for each in tiles])

    assert_as_exact_as_torch(attention, encode)


@pytest.mark.triton
def test_an_encoder_starts_without_room_for_its_largest_picture_but_not_without_its_weights(
    pretend, folders, caplog
):
    settings = Settings(str(folders["qwen2_5"]), device="cuda", dtype="float16", gpu_memory_utilization=0.1)
    pretend.largest_tensor = 2**20
    load_tower(open_family(settings), settings)
    assert "the largest inputs will fail" in caplog.text
    pretend.largest_tensor = 100
    with pytest.raises(
        StartupError, match=r"encoder does not fit.*too much\); raise --gpu-memory-utilization"
    ):
        load_tower(open_family(settings), settings)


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
