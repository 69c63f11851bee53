"""`--quantization int8` and `int4` in whole models: their loss, their bits, their memory and their keys."""

import functools

import pytest
import torch

from support import image_files, quantizing
from support.cases import CASES
from support.in_process import Stages
from support.models import SMOLLM, SMOLVLM, folder_of
from support.oracle import ChatOracle
from support.rounding_loss import answer_logprobs, chat_losses, divergence
from triptych.cli.check import suggest_quantization
from triptych.client import image, message
from triptych.core.errors import StartupError
from triptych.core.settings import DECODER, Settings
from triptych.kernels.cpu import gemm
from triptych.kernels.cpu.backend import CpuKernels
from triptych.kernels.reference import ReferenceKernels
from triptych.models.planning import placement
from triptych.models.planning.memory_plan import host_plan
from triptych.models.registry import open_family

PICTURE = image_files.noise(0, (150, 90))
QUICK_CASES = ("qwen3_5_moe", "llava")


def ask(stages, text="Why?"):
    return stages.chat([message("user", image(PICTURE), text)], 8, logprobs=1, ignore_eos=True)


def loss(exact_stages, stages):
    request = ask(exact_stages)
    [answer] = exact_stages.tokens([request])
    return divergence(*(answer_logprobs(each, request, answer) for each in (exact_stages, stages)))


@pytest.mark.parametrize(
    "name", [name if name in QUICK_CASES else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_every_family_stays_near_its_exact_answer_with_the_same_bits_in_any_batch(folders, cpu_kernels, name):
    exact = Stages(folders[name], cpu_kernels)
    int8 = Stages(folders[name], cpu_kernels, quantization="int8")
    int4 = Stages(folders[name], cpu_kernels, quantization="int4")
    assert 0 < loss(exact, int8) < 0.05
    assert loss(exact, int8) < loss(exact, int4)
    # What 4 bits cost a random model is a matter of chance, so their rounding is checked by the reference's.
    assert loss(Stages(folders[name], ReferenceKernels(), quantization="int4"), int4) < 0.05

    one_thread = Stages(folders[name], CpuKernels(1), quantization="int4")
    [alone] = one_thread.run([ask(one_thread)])
    in_chunks, _ = int4.run([ask(int4), ask(int4, "How so?")], int4.engine(max_num_batched_tokens=7))
    assert in_chunks.logprobs == alone.logprobs


@pytest.mark.parametrize(
    ("method", "options", "weight_format"),
    [
        (None, {}, gemm.INT4),
        ("w4a16", {"group": 32}, gemm.INT4),
        ("awq", {"group": 32}, gemm.INT4_WITH_ZERO_POINTS),
        ("gptq-act-order", {"group": 32}, gemm.INT8),
        ("nf4", {}, gemm.INT8),
    ],
)
def test_int4_keeps_a_checkpoints_codes_where_it_can_and_takes_the_planned_memory(
    folders, cpu_kernels, tmp_path, method, options, weight_format
):
    folder = folders["qwen2"]
    if method:
        folder, _ = quantizing.quantize(folder, tmp_path, method, "visual", **options)
    stages = Stages(folder, cpu_kernels, quantization="int4")
    layers = stages.model.transformer.layers
    linears = [
        each
        for it in layers
        for each in (it.mixer.qkv_proj, it.mixer.o_proj, it.mlp.up_proj, it.mlp.down_proj)
    ]
    parts = [part for each in linears for part, _ in getattr(each, "parts", [(each, None)])]
    assert {part.weight_format for part in parts} == {weight_format}
    assert not method or loss(Stages(folder, cpu_kernels), stages) < 0.01

    # Small layers are padded to whole panels and groups, which the plan leaves out.
    num_bytes = sum(each.weight.nbytes * fraction_used(each) for each in (*parts, stages.model._lm_head))
    planned = host_plan(DECODER, stages.family, Settings(device="cpu"))["weights"]
    assert planned == pytest.approx(num_bytes, rel=0.06)


def fraction_used(layer):
    num_rows = layer.out_features * (1 + layer.activation.is_gated)
    padded_width = -(-layer.in_features // 64) * 64
    return num_rows / (len(layer.weight) * gemm.NR) * layer.in_features / padded_width


def test_each_mode_has_its_own_cache_keys_and_replicas(tiny_idefics3, cpu_kernels):
    modes = [Stages(tiny_idefics3, cpu_kernels, quantization=mode) for mode in (None, "fp8", "int8", "int4")]
    assert len({stages.family.fingerprint for stages in modes}) == 4
    assert len({ask(stages).media[0].key for stages in modes}) == 4


def test_a_gpu_refuses_integer_products(tiny_llama, monkeypatch):
    monkeypatch.setattr("triptych.models.planning.machine.find_devices", lambda: ([], None))
    settings = Settings(str(tiny_llama), quantization="int8")
    with pytest.raises(StartupError, match="int8 runs only on a CPU; give --device cpu"):
        placement.place([(open_family(settings), settings)])


def test_check_suggests_the_mode_that_suits_the_checkpoint_and_the_processor(folders, tmp_path):
    def suggestion(folder, cpu_flags, **options):
        settings = Settings(str(folder), device="cpu", **options)
        return suggest_quantization(open_family(settings), settings, set(cpu_flags.split()))

    plain = folders["qwen2"]
    packed, _ = quantizing.quantize(plain, tmp_path, "w4a16", "visual", group=32)
    assert "no VNNI: --quantization int8" in suggestion(plain, "avx2")
    assert "has VNNI: --quantization int4" in suggestion(packed, "avx2 avx512_vnni")
    assert suggestion(plain, "sse2") is suggestion(plain, "avx2", quantization="int8") is None


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLVLM, SMOLLM])
def test_real_weights_lose_no_more_than_under_llama_cpps_rounding(cpu_kernels, name):
    folder = folder_of(name)
    make_stages = functools.cache(lambda method: Stages(folder, cpu_kernels, quantization=method))
    parts = [image(PICTURE, detail="low")] if name == SMOLVLM else []
    messages = [message("user", *parts, "Tell me a long story about a lighthouse.")]
    with torch.no_grad():
        losses = chat_losses(make_stages, ChatOracle(folder), messages, num_tokens=192)
    assert losses["int8"] <= 1.25 * losses["Q8_0"]
    assert losses["int4"] <= losses["Q4_0"]
