"""The CPU back end against the reference one."""

import os
import subprocess
import sys

import psutil
import pytest
import torch

from support.operations import attend, image_ranges, sequence
from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.cpu.backend import CpuKernels
from triptych.kernels.cpu.target import COMPACTS, FEATURES
from triptych.kernels.interface import Activation, Norm
from triptych.kernels.quantization import QuantizedWeight, cast_to_fp8
from triptych.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


def assert_agree(cpu, compute):
    torch.testing.assert_close(compute(cpu), compute(REFERENCE), atol=2e-5, rtol=2e-5)


def product(kernels, x, *layer, small_batch=False):
    packed = kernels.pack(*layer, small_batch=small_batch)
    kernels.linear(x, packed, out := torch.empty(len(x), packed.out_features))
    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 128), (5, 33, 70), (16, 7, 2), (203, 1100, 194)]
)
def test_linear(cpu, dtype, activation, rows, inputs, outputs):
    x, bias = torch.randn(rows, inputs + 3)[:, :inputs], torch.randn(outputs)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    assert_agree(cpu, lambda kernels: product(kernels, x, weight, bias, activation))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_widened_once_for_many_rows_give_the_same_bits(cpu, dtype):
    x, weight = torch.randn(100, 603), torch.randn(70, 603).to(dtype)
    in_threes = torch.cat([product(cpu, rows, weight) for rows in x.split(3)])
    assert torch.equal(product(cpu, x, weight), in_threes)


def test_linear_adds_to_its_output_and_writes_nothing_beside_it(cpu):
    x, weight, before = torch.randn(9, 40), torch.randn(37, 40), torch.randn(11, 50)
    after = before.clone()
    cpu.linear(x, cpu.pack(weight), after[1:10, 5:42], add=True)
    before[1:10, 5:42] += x @ weight.T
    torch.testing.assert_close(after, before)


@pytest.mark.parametrize(
    "activation", [Activation.GELU, Activation.GELU_TANH, Activation.SWIGLU, Activation.GEGLU_TANH]
)
def test_activations_hold_far_from_zero(cpu, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e4, -200, 200, 1e4])])[:, None]
    layer = torch.ones(2, 1), None, activation
    torch.testing.assert_close(product(cpu, x, *layer), product(REFERENCE, x, *layer), atol=1e-6, rtol=1e-6)


def test_float32_weights_are_narrowed_only_where_that_is_exact(cpu):
    weight = torch.randn(300, 16).bfloat16().float()
    assert cpu.pack(weight).weight.dtype == torch.bfloat16
    weight[-1, -1] = 1 + 2**-20
    assert torch.equal(product(cpu, torch.eye(16), weight), weight.T)


@pytest.mark.parametrize("rows", [1, 6, 7, 100])
@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
def test_compact_weights_are_smaller_and_give_the_same_bits(cpu, rows, activation):
    x, layer = torch.randn(rows, 300), ((0.05 * torch.randn(1016, 300)).bfloat16(), None, activation)
    assert (cpu.pack(*layer, small_batch=True).weight.nbytes < 0.81 * layer[0].nbytes) == COMPACTS
    assert torch.equal(product(cpu, x, *layer, small_batch=True), product(cpu, x, *layer))


def test_every_finite_bfloat16_survives_compacting(cpu):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    every = every[every.isfinite()]
    ordinary = torch.randn(4096 * 128 - len(every)).bfloat16()
    weight = torch.cat([every[every.abs().argsort()], ordinary]).view(4096, 128)
    assert (cpu.pack(weight, small_batch=True).weight.nbytes < weight.nbytes) == COMPACTS
    assert torch.equal(product(cpu, torch.eye(128), weight, small_batch=True), weight.T.float())


def test_weights_that_would_hardly_shrink_stay_plain(cpu):
    sparse = (torch.randn(128, 64) * (torch.rand(128, 64) < 0.5)).bfloat16()
    assert cpu.pack(sparse, small_batch=True).weight.nbytes == sparse.nbytes


@pytest.mark.parametrize("width", [5, 64, 577])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(cpu, width, centred):
    x = torch.randn(35, width) * 3 + 2
    layer = Norm(torch.randn(width), torch.randn(width) if centred else None, 0.01)

    def normalise(kernels):
        kernels.norm(x, layer, out := torch.empty_like(x))
        return out

    assert_agree(cpu, normalise)


@pytest.mark.parametrize("head_size", [8, 64, 72])
def test_rotate(cpu, head_size):
    x, positions, table = torch.randn(19, 4 * head_size), torch.randint(50, (19,)), torch.randn(50, head_size)

    def rotate(kernels):
        kernels.rotary_embedding((out := x.clone())[:, : 3 * head_size], positions, table)
        return out

    assert_agree(cpu, rotate)


def test_select_rows(cpu):
    x, rows = torch.randn(40, 21), torch.randint(40, (33,))
    cpu.index_select(x, rows, out := torch.empty(33, 21))
    assert torch.equal(out, x[rows])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("heads", [(9, 3, 64), (2, 2, 8), (4, 1, 72), (2, 1, 128), (64, 1, 16), (4, 2, 256)])
def test_attention_over_ragged_sequences_in_shuffled_blocks(cpu, heads, causal):
    shapes = [(1, 1), (1, 64), (1, 65), (70, 70), (23, 200), (1, 129)]
    sequences = [sequence(new, total, *heads) for new, total in shapes]
    assert_agree(cpu, lambda kernels: attend(kernels, sequences, *heads[1:], causal))


def test_a_row_has_the_same_bits_in_any_batch_on_any_number_of_threads(cpu):
    alone = CpuKernels(threads=1)
    x, layer = torch.randn(150, 1500), (torch.randn(200, 1500).bfloat16(), None, Activation.SWIGLU)
    queries, keys, values = whole = sequence(150, 150, 9, 3, 64)
    products = product(cpu, x, *layer)
    attended = attend(cpu, [sequence(3, 40, 9, 3, 64), whole], 3, 64)[3:]
    for start, end in [(0, 1), (15, 16), (63, 65), (77, 100), (149, 150)]:
        assert torch.equal(product(alone, x[start:end], *layer), products[start:end])
        chunk = queries[start:end], keys[:end], values[:end]
        assert torch.equal(attend(alone, [chunk], 3, 64), attended[start:end])


def test_a_captured_program_replays_in_order_on_new_contents():
    crowded = CpuKernels(threads=8)
    shift = crowded.pack(torch.eye(192).roll(1, 0))
    first, second = torch.empty(2, 7, 192)

    def launch():
        for _ in range(25):
            crowded.linear(first, shift, second)
            crowded.linear(second, shift, first)

    replay = crowded.capture(launch)
    for turn in range(100):
        crowded.halve_threads(turn % 3 == 0)
        first.copy_(start := torch.randn(7, 192))
        replay()
        assert torch.equal(first, start.roll(50, 1))


def test_the_caches_pages_are_not_touched_until_used(cpu):
    def resident_mib():
        return psutil.Process().memory_info().rss / 2**20

    spec, before = KVCacheSpec(30, 3, 64), resident_mib()
    caches = cpu.allocate_kv_cache(spec, 2**30 // cpu.block_bytes(spec))
    for cache in caches:
        cpu.write_kv_cache(*torch.ones(2, 100, 192), torch.arange(100), cache)
    assert resident_mib() - before < 32


def test_a_misshapen_operand_is_refused_before_memory_is_touched(cpu):
    with pytest.raises(ValueError, match="expected 3 rows of 8"):
        cpu.linear(torch.randn(3, 4), cpu.pack(torch.randn(8, 4)), torch.empty(2, 8))


def other_processors():
    yield "generic", ""
    if "+avx512f" in FEATURES:
        yield "haswell", "+avx,+avx2,+fma,+f16c"


@pytest.mark.parametrize(("name", "features"), list(other_processors()))
def test_all_of_this_holds_when_compiled_for_another_processor(name, features):
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not another_processor"]
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.parametrize("window", [1, 17, 100])
def test_a_window_hides_all_but_the_last_positions(cpu, window):
    queries, keys, values = long = sequence(90, 200, 4, 2, 16)
    attended = attend(cpu, [long], 2, 16, window=window)
    torch.testing.assert_close(attended, attend(ReferenceKernels(), [long], 2, 16, window=window))
    torch.testing.assert_close(
        attended[-1:], attend(cpu, [(queries[-1:], keys[-window:], values[-window:])], 2, 16)
    )
    assert torch.equal(
        attended[-1:], attend(cpu, [(queries[-1:], keys[64:], values[64:])], 2, 16, window=window)
    )


@pytest.mark.parametrize("spec", [{"is_fp8": True}, {"latent_size": 70}, {"is_fp8": True, "latent_size": 64}])
def test_attention_over_fp8_and_latents(cpu, spec):
    sequences = [sequence(new, total, 4, 1, 80) for new, total in ((1, 1), (70, 70), (3, 130))]
    expected = attend(ReferenceKernels(), sequences, 1, 80, **spec)
    torch.testing.assert_close(attend(cpu, sequences, 1, 80, **spec), expected, atol=2e-5, rtol=0)


def test_the_cache_rounds_to_fp8_as_torch_does(cpu):
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, exact * 1.01, torch.tensor([1e9, 1e-9])])
    keys = torch.cat([values, -values])[None]
    [cache] = cpu.allocate_kv_cache(KVCacheSpec(1, 1, keys.shape[1], is_fp8=True), 1)
    cpu.write_kv_cache(keys, keys, torch.tensor([0]), cache)
    assert torch.equal(cache.keys[0, 0, :, 0], cast_to_fp8(keys[0]))


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU, Activation.QUICK_GELU])
@pytest.mark.parametrize(
    ("four_bits", "has_offsets", "group"), [(True, False, 64), (True, True, 5), (False, False, 177)]
)
def test_products_over_quantised_weights(cpu, four_bits, has_offsets, group, activation):
    codes = torch.randint(16 if four_bits else 127, (300, 177), dtype=torch.uint8)
    codes |= 0 if four_bits else torch.randint(2, codes.shape, dtype=torch.uint8) << 7
    scales, offsets = torch.rand(2, 300, cdiv(177, group)) / (8 if four_bits else 500)
    weight = QuantizedWeight(
        codes, torch.randn(16) if four_bits else None, group, scales, offsets if has_offsets else None
    )
    x, bias, results = torch.randn(20, 177).repeat(3, 1), torch.randn(300), []
    for kernels, rows in ((ReferenceKernels(), 60), (cpu, 60), (cpu, 20), (cpu, 1)):
        layer = kernels.pack(weight, bias, activation)
        kernels.linear(x[:rows], layer, out := torch.empty(rows, layer.out_features))
        results.append(out)
    torch.testing.assert_close(results[1], results[0], atol=2e-5, rtol=1e-5)
    assert all(torch.equal(fewer, results[1][: len(fewer)]) for fewer in results[2:])


def test_the_reference_geglu_is_torchs():
    x, weight = torch.randn(5, 8), torch.randn(12, 8)
    expected = torch.nn.functional.gelu(x @ weight[:6].T, approximate="tanh") * (x @ weight[6:].T)
    torch.testing.assert_close(product(REFERENCE, x, weight, None, Activation.GEGLU_TANH), expected)


def test_norm_adds_to_its_output(cpu):
    x, before, weight = torch.randn(35, 77), torch.randn(35, 77), torch.randn(77)
    expected = before + x * (x.square().mean(1, keepdim=True) + 0.01).rsqrt() * weight
    for kernels in (REFERENCE, cpu):
        kernels.norm(x, Norm(weight, None, 0.01), out := before.clone(), add=True)
        torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("head_size", [16, 256])
def test_kv_starts_give_each_token_its_own_range(cpu, head_size):
    queries, keys, values = whole = sequence(120, 200, 1, 1, head_size)
    ranges = image_ranges(120, 200, 30, range(100, 170))
    expected = torch.stack(
        [
            (keys[a:b] @ query / head_size**0.5).softmax(0) @ values[a:b]
            for query, (a, b) in zip(queries, ranges, strict=True)
        ]
    )
    for kernels in (REFERENCE, cpu):
        attended = attend(kernels, [whole], 1, head_size, window=5, ranges=ranges)
        torch.testing.assert_close(attended, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("window", [1, 17, 100])
def test_kv_starts_give_the_bits_of_a_sliding_window(cpu, window):
    queries, keys, values = whole = sequence(90, 330, 4, 2, 16)
    expected = attend(cpu, [whole], 2, 16, window=window)
    for new, dropped in [(90, 0), (90, 128), (7, 64), (1, 192)]:
        chunk = queries[-new:], keys[dropped:], values[dropped:]
        ranges = image_ranges(new, 330 - dropped, window, range(0))
        assert torch.equal(attend(cpu, [chunk], 2, 16, ranges=ranges), expected[-new:])
