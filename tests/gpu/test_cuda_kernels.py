"""The GPU back end against the reference one, which computes in float32."""

import logging
import sys
import types

import pytest
import torch

from support.kernel_inputs import (
    MIXED_FORMATS,
    QUANTIZED_FORMATS,
    Sequence,
    copy_to,
    fp8_rounding_cases,
    random_sequence,
    random_weight,
    run_attention,
    sliding_window_ranges,
)
from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.cuda import gemm, triton_attention
from triptych.kernels.cuda.backend import CudaKernels
from triptych.kernels.interface import Activation, Norm
from triptych.kernels.quantization import cast_to_fp8
from triptych.kernels.reference import ReferenceKernels
from triptych.kernels.split_linear import pack_fused

# Batches, as each sequence's (query_len, kv_len).
RAGGED = [(1, 1), (1, 16), (70, 70), (23, 290), (2, 33)]
SHORT_RAGGED = [(1, 1), (5, 70), (2, 33)]
DECODE = [(1, 1), (1, 530), (1, 17)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_matches_reference(dtype, compute):
    tolerance = 2e-5 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    actual = compute(CudaKernels(dtype))
    expected = compute(ReferenceKernels())
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def random_batch(lengths, num_heads, num_kv_heads, head_size, dtype=torch.float32):
    """Rounds the values to `dtype`, so that both back ends round them to the same FP8 numbers."""
    batch = []
    for query_len, kv_len in lengths:
        sequence = random_sequence(query_len, kv_len, num_heads, num_kv_heads, head_size)
        batch.append(Sequence(*(tensor.to(dtype).float() for tensor in sequence)))
    return batch


@pytest.mark.parametrize(
    ("weight_format", "activation", "has_bias", "add"),
    [
        *(("plain", activation, True, False) for activation in Activation),
        ("plain", Activation.NONE, False, False),
        ("plain", Activation.NONE, False, True),
        ("plain", Activation.NONE, True, True),
        *((weight_format, Activation.SWIGLU, True, False) for weight_format in QUANTIZED_FORMATS),
        *((weight_format, Activation.NONE, False, True) for weight_format in QUANTIZED_FORMATS),
        ("nf4", Activation.GEGLU_TANH, True, False),
    ],
)
def test_linear_writes_only_within_its_output(gpu, dtype, weight_format, activation, has_bias, add):
    x = torch.randn(19, 140)
    initial = torch.randn(21, 80)
    weight = random_weight(weight_format, 70, 131)
    bias = torch.randn(70) if has_bias else None

    def compute(kernels):
        layer = kernels.pack(weight, bias, activation)
        buffer = copy_to(kernels, initial)
        out = buffer[1:20, 8 : 8 + layer.out_features]
        kernels.linear(copy_to(kernels, x)[:, :131], layer, out, add=add)
        return buffer

    assert_matches_reference(dtype, compute)


@pytest.mark.parametrize(
    ("weight_format", "num_tokens", "activation"),
    [
        ("awq", 1, Activation.SWIGLU),
        slow("nf4", 19, Activation.NONE),
        *(slow(weight_format, 2, Activation.NONE) for weight_format in QUANTIZED_FORMATS),
    ],
)
def test_split_k(gpu, dtype, weight_format, num_tokens, activation):
    """K has 14 blocks, the last of them partial, in three splits."""
    assert gemm.choose_num_splits(num_tiles=4, in_features=841) == 3
    x = torch.randn(num_tokens, 841)
    initial = torch.randn(num_tokens, 40)
    weight = random_weight(weight_format, 40, 841)
    bias = torch.randn(40)

    def compute(kernels):
        layer = kernels.pack(weight, bias, activation)
        out = copy_to(kernels, initial)
        kernels.linear(copy_to(kernels, x), layer, out[:, : layer.out_features], add=num_tokens > 1)
        return out

    assert_matches_reference(dtype, compute)


def test_few_rows_and_long_contexts_have_programs_for_every_multiprocessor():
    # A 7B model's output projection, and one stream with four KV heads.
    assert 112 * gemm.choose_num_splits(num_tiles=112, in_features=3584) >= 2 * 132
    assert 4 * triton_attention.choose_num_splits(4, max_kv_len=32768, is_decode=True) >= 132
    assert triton_attention.choose_num_splits(1024, max_kv_len=131072, is_decode=True) > 1
    assert triton_attention.choose_num_splits(1024, max_kv_len=131072, is_decode=False) == 1


def test_project_heads(gpu, dtype):
    x = torch.randn(5, 3 * 16 + 7)
    weights = torch.randn(3, 24, 16) / 4
    appended = torch.randn(5, 3, 8)

    def compute(kernels):
        layers = kernels.group_experts([kernels.pack(weight) for weight in weights])
        out = kernels.allocate_activations(5, 3 * 32).unflatten(1, (3, 32))
        heads = copy_to(kernels, x)[:, 7:].unflatten(1, (3, 16))
        kernels.project_heads(heads, layers, out, copy_to(kernels, appended))
        return out

    assert_matches_reference(dtype, compute)


@pytest.mark.parametrize("counts", [(0, 3, 0, 1), (70, 0, 17, 1)])
@pytest.mark.parametrize("weight_format", ["plain", "awq", "fp8", "int4-ordered"])
def test_grouped_linear(gpu, dtype, weight_format, counts):
    x = torch.randn(sum(counts), 72)
    weights = [random_weight(weight_format, 40, 72) for _ in counts]

    def compute(kernels):
        layers = kernels.group_experts([kernels.pack(weight, None, Activation.SWIGLU) for weight in weights])
        out = kernels.allocate_activations(len(x), 20)
        kernels.grouped_linear(copy_to(kernels, x), layers, copy_to(kernels, torch.tensor(counts)), out)
        return out

    assert_matches_reference(dtype, compute)


def test_experts_and_projections_that_are_stored_differently(gpu, dtype):
    counts = torch.tensor([2, 17, 1, 3, 2])
    x = torch.randn(25, 72)
    formats = [("int8", "int8"), *MIXED_FORMATS, ("int8", "int8")]
    experts = [[random_weight(weight_format, 20, 72) for weight_format in pair] for pair in formats]

    def compute(kernels):
        layers = [pack_fused(kernels, weights, None, Activation.SWIGLU) for weights in experts]
        out = kernels.allocate_activations(len(x), 40)
        kernels.linear(copy_to(kernels, x), layers[1], out[:, 20:])
        grouped = kernels.group_experts(layers)
        kernels.grouped_linear(copy_to(kernels, x), grouped, copy_to(kernels, counts), out[:, :20])
        return out

    assert_matches_reference(dtype, compute)


@pytest.mark.parametrize(
    ("num_heads", "head_size", "has_bias"), [(1, 577, True), (1, 3000, False), (3, 24, False)]
)
def test_norm_in_place(gpu, dtype, num_heads, head_size, has_bias):
    x = torch.randn(9, num_heads * head_size + 5) * 3 + 2
    weight, bias = torch.randn(2, head_size)

    def compute(kernels):
        layer = Norm(copy_to(kernels, weight), copy_to(kernels, bias) if has_bias else None, eps=0.01)
        buffer = copy_to(kernels, x)
        kernels.norm(buffer[:, 5:], layer, buffer[:, 5:])
        return buffer

    assert_matches_reference(dtype, compute)


def test_norm_adds_to_its_output(gpu, dtype):
    x, initial = torch.randn(2, 9, 77)
    weight = torch.randn(77)

    def compute(kernels):
        out = copy_to(kernels, initial)
        kernels.norm(copy_to(kernels, x), Norm(copy_to(kernels, weight), None, eps=0.01), out, add=True)
        return out

    assert_matches_reference(dtype, compute)


@pytest.mark.parametrize("is_neox_style", [True, False])
@pytest.mark.parametrize(("head_size", "rotary_dim"), [(8, 8), (128, 128), (72, 72), (72, 18)])
def test_rotary_embedding(gpu, dtype, head_size, rotary_dim, is_neox_style):
    x = torch.randn(19, 4 * head_size)
    positions = torch.randint(50, (19,))
    cos_sin_cache = torch.rand(50, rotary_dim)

    def compute(kernels):
        buffer = copy_to(kernels, x)
        heads = buffer[:, : 3 * head_size]
        operands = copy_to(kernels, positions), copy_to(kernels, cos_sin_cache)
        kernels.rotary_embedding(heads, *operands, head_size, is_neox_style=is_neox_style)
        return buffer

    assert_matches_reference(dtype, compute)


def test_write_kv_cache_rounds_to_fp8_as_torch_does_and_skips_padding(gpu):
    kernels = CudaKernels(torch.float32)
    cases = fp8_rounding_cases()
    keys = torch.stack([cases, -cases, cases])
    [cache] = kernels.allocate_kv_cache(KVCacheSpec(1, 1, len(cases), dtype="fp8"), num_blocks=1)
    cache.keys.zero_()
    slot_mapping = copy_to(kernels, torch.tensor([0, 1, -1]))
    kernels.write_kv_cache(copy_to(kernels, keys), copy_to(kernels, keys), slot_mapping, cache)
    assert torch.equal(cache.values[0, 0, :2].cpu(), cast_to_fp8(keys[:2]))
    assert not cache.keys[0, 0, 2:].any()


@pytest.mark.parametrize(
    ("lengths", "num_heads", "num_kv_heads", "head_size", "options"),
    [
        slow(RAGGED, 4, 2, 72, {}),
        slow(RAGGED, 2, 2, 16, {"is_causal": False}),
        (RAGGED, 2, 1, 16, {"sliding_window": 20}),
        slow(DECODE, 20, 1, 64, {}),
        slow([(1, 8300), (3, 40)], 1, 1, 16, {}),
        (DECODE, 4, 2, 16, {"sliding_window": 300}),
    ],
)
def test_attention_over_shuffled_blocks(
    gpu, attention, dtype, lengths, num_heads, num_kv_heads, head_size, options
):
    batch = random_batch(lengths, num_heads, num_kv_heads, head_size)
    assert_matches_reference(
        dtype, lambda kernels: run_attention(kernels, batch, num_kv_heads, head_size, **options)
    )
    if gpu and attention == "flash":
        function = "fwd_kvcache" if lengths is DECODE else "varlen_fwd"
        assert gpu.flash_calls == ([] if dtype == torch.float32 else [function])


@pytest.mark.parametrize(
    ("lengths", "head_size"), [([(1, 1), (70, 100)], 16), ([(35, 100)], 256), slow(DECODE, 256)]
)
def test_attention_with_kv_starts_always_uses_triton(gpu, attention, lengths, head_size):
    batch = random_batch(lengths, 2, 1, head_size)
    kv_ranges = []
    for query_len, kv_len in lengths:
        kv_ranges += sliding_window_ranges(query_len, kv_len, sliding_window=20, image=range(40, 80))

    def compute(kernels):
        # The sliding window must be ignored.
        return run_attention(kernels, batch, 1, head_size, sliding_window=5, kv_ranges=kv_ranges)

    assert_matches_reference(torch.float16, compute)
    if gpu and attention == "flash":
        assert gpu.flash_calls == []


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[(1, 1), (20, 40)], [(1, 40), (1, 3)]])
def test_heads_of_512_always_use_triton(gpu, attention, dtype, lengths):
    batch = random_batch(lengths, 2, 1, 512)
    assert_matches_reference(dtype, lambda kernels: run_attention(kernels, batch, 1, 512))
    if gpu and attention == "flash":
        assert gpu.flash_calls == []


@pytest.mark.parametrize("lengths", [SHORT_RAGGED, slow(DECODE)])
@pytest.mark.parametrize(
    "options", [{"cache_dtype": "fp8"}, {"latent_size": 70}, {"cache_dtype": "fp8", "latent_size": 64}]
)
def test_attention_over_fp8_and_mla_caches(gpu, dtype, options, lengths):
    batch = random_batch(lengths, 2, 1, 80, dtype)
    assert_matches_reference(dtype, lambda kernels: run_attention(kernels, batch, 1, 80, **options))


@pytest.mark.parametrize(
    ("dtype", "spec", "message"),
    [
        (torch.float16, KVCacheSpec(1, 1, 64), "attention: flash-attn"),
        (torch.float32, KVCacheSpec(1, 1, 64), "Triton, since flash-attn takes no float32"),
        (torch.float16, KVCacheSpec(1, 1, 576, latent_size=512), "Triton, since flash-attn has no MLA"),
        (torch.float16, KVCacheSpec(1, 1, 64, dtype="fp8"), "Triton, since flash-attn reads no FP8 cache"),
        (torch.float16, KVCacheSpec(1, 1, 20), "Triton, since flash-attn takes no heads of 20"),
    ],
)
def test_the_choice_of_attention_is_logged_with_its_reason(attention, dtype, spec, message, caplog):
    caplog.set_level(logging.INFO)
    kernels = CudaKernels(dtype, spec)
    kernels.allocate_kv_cache(spec, num_blocks=1)
    if attention == "triton" and dtype != torch.float32:
        message = "Triton, since flash-attn is not installed"
    assert message in caplog.text
    assert kernels.block_size == (16 if "Triton" in message else 256)


@pytest.mark.parametrize(
    ("version", "block_size"), [("2.8.3.post1", 256), ("2.8.3+cu12", 256), ("2.8.4", 16)]
)
def test_only_the_known_flash_attn_is_used(gpu, monkeypatch, version, block_size):
    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(__version__=version))
    assert CudaKernels(torch.float16).block_size == block_size
