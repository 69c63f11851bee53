"""The GPU back end against the reference one, which computes in float32."""

import logging

import pytest
import torch

from support.operations import FORMATS, attend, image_ranges, random_weight, sequence, there
from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.cuda.backend import CudaKernels
from triptych.kernels.interface import Activation, Norm
from triptych.kernels.quantization import cast_to_fp8
from triptych.kernels.reference import ReferenceKernels

RAGGED = [(1, 1), (1, 16), (70, 70), (23, 290), (2, 33)]
DECODING = [(1, 1), (1, 530), (1, 17)]


def assert_agree(dtype, compute):
    tolerance = 2e-5 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    actual, expected = compute(CudaKernels(dtype)), compute(ReferenceKernels())
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("kind", "activation", "has_bias", "add"),
    [
        *(("plain", each, True, False) for each in Activation),
        *(("plain", Activation.NONE, has_bias, add) for has_bias, add in ((0, 0), (0, 1), (1, 1))),
        *((kind, Activation.SWIGLU, True, False) for kind in FORMATS[1:]),
        *((kind, Activation.NONE, False, True) for kind in FORMATS[1:]),
    ],
)
def test_a_product_writes_its_own_rows_and_nothing_beside(gpu, dtype, kind, activation, has_bias, add):
    x, before = torch.randn(19, 140), torch.randn(21, 80)
    layer = random_weight(kind, 70, 131), torch.randn(70) if has_bias else None, activation

    def multiply(kernels):
        packed, after = kernels.pack(*layer), there(kernels, before)
        kernels.linear(
            there(kernels, x)[:, :131], packed, after[1:20, 8 : 8 + packed.out_features], add=bool(add)
        )
        return after

    assert_agree(dtype, multiply)


@pytest.mark.parametrize("counts", [(0, 3, 0, 1), (70, 0, 17, 1)])
@pytest.mark.parametrize("kind", ["plain", "awq", "fp8"])
def test_grouped_products(gpu, dtype, kind, counts):
    x, weights = torch.randn(sum(counts), 72), [random_weight(kind, 40, 72) for _ in counts]

    def multiply(kernels):
        layers = kernels.group_experts([kernels.pack(each, None, Activation.SWIGLU) for each in weights])
        out = kernels.allocate_activations(len(x), 20)
        kernels.grouped_linear(there(kernels, x), layers, there(kernels, torch.tensor(counts)), out)
        return out

    assert_agree(dtype, multiply)


@pytest.mark.parametrize(("heads", "size", "centred"), [(1, 577, True), (1, 3000, False), (3, 24, False)])
def test_norm(gpu, dtype, heads, size, centred):
    x, (weight, bias) = torch.randn(9, heads * size + 5) * 3 + 2, torch.randn(2, size)

    def normalise(kernels):
        layer, out = (
            Norm(there(kernels, weight), there(kernels, bias) if centred else None, 0.01),
            there(kernels, x),
        )
        kernels.norm(out[:, 5:], layer, out[:, 5:])
        return out

    assert_agree(dtype, normalise)


@pytest.mark.parametrize("size", [8, 72, 128])
def test_rotate(gpu, dtype, size):
    operands = torch.randn(19, 4 * size), torch.randint(50, (19,)), torch.rand(50, size)

    def rotate(kernels):
        out, *others = (there(kernels, each) for each in operands)
        kernels.rotary_embedding(out[:, : 3 * size], *others)
        return out

    assert_agree(dtype, rotate)


def test_the_cache_rounds_to_fp8_as_torch_does_and_passes_over_padding(gpu):
    kernels, exact = (
        CudaKernels(torch.float32),
        torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
    )
    values = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.01, torch.tensor([1e9, 1e-9])])
    keys = torch.stack([values, -values, values])
    [cache] = kernels.allocate_kv_cache(KVCacheSpec(1, 1, len(values), is_fp8=True), 1)
    cache.keys.zero_()
    kernels.write_kv_cache(*[there(kernels, keys)] * 2, there(kernels, torch.tensor([0, 1, -1])), cache)
    assert torch.equal(cache.values[0, 0, :2].cpu(), cast_to_fp8(keys[:2]))
    assert not cache.keys[0, 0, 2:].any()


def sequences(shapes, *heads, dtype=torch.float32):
    """Rounded, so that a value on the edge between two FP8 numbers is the same for both back ends."""
    return [[each.to(dtype).float() for each in sequence(*shape, *heads)] for shape in shapes]


@pytest.mark.parametrize(
    ("shapes", "heads", "options"),
    [
        (RAGGED, (4, 2, 72), {}),
        (RAGGED, (2, 2, 16), {"causal": False}),
        (RAGGED, (2, 1, 16), {"window": 20}),
        (DECODING, (20, 1, 64), {}),
        (DECODING, (4, 2, 16), {"window": 300}),
    ],
)
def test_attention_over_ragged_sequences_in_shuffled_pages(gpu, attention, dtype, shapes, heads, options):
    batch = sequences(shapes, *heads)
    assert_agree(dtype, lambda kernels: attend(kernels, batch, *heads[1:], **options))
    if gpu and attention == "flash":
        name = "fwd_kvcache" if shapes is DECODING else "varlen_fwd"
        assert gpu.flash_calls == ([] if dtype == torch.float32 else [name])


@pytest.mark.parametrize("shapes", [[(1, 1), (5, 70), (2, 33)], DECODING])
@pytest.mark.parametrize("spec", [{"is_fp8": True}, {"latent_size": 70}, {"is_fp8": True, "latent_size": 64}])
def test_attention_over_fp8_and_latents(gpu, dtype, spec, shapes):
    batch = sequences(shapes, 2, 1, 80, dtype=dtype)
    assert_agree(dtype, lambda kernels: attend(kernels, batch, 1, 80, **spec))


@pytest.mark.parametrize(
    ("dtype", "spec", "said"),
    [
        (torch.float16, KVCacheSpec(1, 1, 64), "attention: flash-attn"),
        (torch.float32, KVCacheSpec(1, 1, 64), "Triton, since flash-attn takes no float32"),
        (torch.float16, KVCacheSpec(1, 1, 576, latent_size=512), "Triton, since flash-attn has no MLA"),
        (torch.float16, KVCacheSpec(1, 1, 64, is_fp8=True), "Triton, since flash-attn reads no FP8 cache"),
        (torch.float16, KVCacheSpec(1, 1, 20), "Triton, since flash-attn takes no heads of 20"),
    ],
)
def test_the_choice_of_attention_is_told_with_its_reason(attention, dtype, spec, said, caplog):
    caplog.set_level(logging.INFO)
    (kernels := CudaKernels(dtype, spec)).allocate_kv_cache(spec, 1)
    if attention == "triton" and dtype != torch.float32:
        said = "Triton, since flash-attn is not installed"
    assert said in caplog.text
    assert kernels.block_size == (16 if "Triton" in said else 256)


def test_norm_adds_to_its_output(gpu, dtype):
    x, before, weight = torch.randn(9, 77), torch.randn(9, 77), torch.randn(77)

    def normalise(kernels):
        out = there(kernels, before)
        kernels.norm(there(kernels, x), Norm(there(kernels, weight), None, 0.01), out, add=True)
        return out

    assert_agree(dtype, normalise)


@pytest.mark.parametrize(
    ("shapes", "head_size"), [([(1, 1), (70, 100)], 16), ([(35, 100)], 256), (DECODING, 256)]
)
def test_kv_starts_go_to_triton(gpu, attention, shapes, head_size):
    batch = sequences(shapes, 2, 1, head_size)
    ranges = [each for shape in shapes for each in image_ranges(*shape, 20, range(40, 80))]
    assert_agree(torch.float16, lambda kernels: attend(kernels, batch, 1, head_size, window=5, ranges=ranges))
    if gpu and attention == "flash":
        assert gpu.flash_calls == []
