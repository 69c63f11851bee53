"""The CPU back end against the reference one, and the reference against plain torch."""

import psutil
import pytest
import torch
from torch.nn import functional

from support.kernel_inputs import (
    MIXED_FORMATS,
    QUANTIZED_FORMATS,
    Sequence,
    fp8_rounding_cases,
    random_sequence,
    random_weight,
    run_attention,
    sliding_window_ranges,
)
from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.cpu.backend import CpuKernels
from triptych.kernels.cpu.target import CAN_UPCAST_FLOAT16, COMPRESSES_BFLOAT16, MULTIPLIES_BFLOAT16
from triptych.kernels.interface import Activation, Norm
from triptych.kernels.quantization import cast_to_fp8
from triptych.kernels.reference import ReferenceKernels
from triptych.kernels.split_linear import pack_fused

REFERENCE = ReferenceKernels()


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


def assert_matches_reference(cpu, compute):
    torch.testing.assert_close(compute(cpu), compute(REFERENCE), atol=2e-5, rtol=2e-5)


def run_linear(kernels, x, weight, bias=None, activation=Activation.NONE, small_batch=False):
    layer = kernels.pack(weight, bias, activation, small_batch=small_batch)
    # Some activations multiply by what `out` holds.
    out = torch.linspace(-1, 1, layer.out_features).repeat(len(x), 1)
    kernels.linear(x, layer, out)
    return out


# Linear layers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize(
    ("num_tokens", "in_features", "out_features"), [(1, 64, 128), (5, 33, 70), (16, 7, 2), (203, 1100, 194)]
)
def test_linear(cpu, dtype, activation, num_tokens, in_features, out_features):
    x = torch.randn(num_tokens, in_features + 3)[:, :in_features]
    bias = torch.randn(out_features)
    weight = (torch.randn(out_features, in_features) / in_features**0.5).to(dtype)
    assert_matches_reference(cpu, lambda kernels: run_linear(kernels, x, weight, bias, activation))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("small_batch", [False, True])
@pytest.mark.parametrize("width", [7, 328])
def test_embeddings_are_read_back_exactly_from_a_packed_head(cpu, dtype, small_batch, width):
    weight = torch.randn(150, width)
    # Outliers, which compression stores as they are.
    weight[::40, ::50] = 1e-7
    head = cpu.pack(weight.to(dtype), small_batch=small_batch)
    token_ids = torch.randperm(150)
    out = torch.empty(150, width)
    cpu.embedding(token_ids, head, out)
    assert torch.equal(out, weight[token_ids].to(dtype).float())
    with pytest.raises(IndexError, match="outside the vocabulary of 150"):
        cpu.embedding(token_ids + 1, head, out)


def test_the_reference_geglu_matches_torch():
    x = torch.randn(5, 8)
    gate, up = torch.randn(2, 6, 8)
    expected = functional.gelu(x @ gate.T, approximate="tanh") * (x @ up.T)
    actual = run_linear(REFERENCE, x, torch.cat([gate, up]), activation=Activation.GEGLU_TANH)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_upcast_once_for_many_tokens_give_the_same_bits(cpu, dtype):
    x = torch.randn(100, 603)
    weight = torch.randn(70, 603).to(dtype)
    in_small_batches = torch.cat([run_linear(cpu, batch, weight) for batch in x.split(3)])
    assert torch.equal(run_linear(cpu, x, weight), in_small_batches)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("out_features", [64, 150, 300])
def test_one_token_alone_has_the_bits_that_it_has_in_a_batch(cpu, dtype, out_features):
    x = torch.randn(2, 77)
    layer = cpu.pack(torch.randn(out_features, 77).to(dtype), torch.randn(out_features))
    together = torch.randn(2, out_features)
    alone = together[:1].clone()
    cpu.linear(x, layer, together, add=True)
    cpu.linear(x[:1], layer, alone, add=True)
    assert torch.equal(alone, together[:1])


@pytest.mark.parametrize("small_batch", [False, True])
@pytest.mark.parametrize("in_features", [2, 77, 600])
def test_bfloat16_rounds_both_operands_only_where_the_cpu_multiplies_them(small_batch, in_features):
    kernels = CpuKernels(2, "bfloat16")
    x = torch.randn(61, in_features)
    x[5, 1] = torch.nan
    weight = torch.randn(150, in_features) / in_features**0.5
    is_rounded = MULTIPLIES_BFLOAT16 and in_features % 2 == 0
    expected = x.bfloat16().float() @ weight.bfloat16().float().T if is_rounded else x @ weight.T
    together = run_linear(kernels, x, weight, small_batch=small_batch)
    torch.testing.assert_close(together, expected, atol=2e-5, rtol=2e-5, equal_nan=True)
    for batch_size in (1, 4):
        batches = [
            run_linear(kernels, batch, weight, small_batch=small_batch) for batch in x.split(batch_size)
        ]
        torch.testing.assert_close(torch.cat(batches), together, atol=0, rtol=0, equal_nan=True)


def test_linear_adds_to_its_output_and_writes_nothing_outside_it(cpu):
    x = torch.randn(9, 40)
    weight = torch.randn(37, 40)
    buffer = torch.randn(11, 50)
    expected = buffer.clone()
    expected[1:10, 5:42] += x @ weight.T
    cpu.linear(x, cpu.pack(weight), buffer[1:10, 5:42], add=True)
    torch.testing.assert_close(buffer, expected)


@pytest.mark.parametrize(
    "activation", [Activation.GELU, Activation.GELU_TANH, Activation.SWIGLU, Activation.GEGLU_TANH]
)
def test_activations_are_accurate_far_from_zero(cpu, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e4, -200, 200, 1e4])])[:, None]
    actual = run_linear(cpu, x, torch.ones(2, 1), activation=activation)
    expected = run_linear(REFERENCE, x, torch.ones(2, 1), activation=activation)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)


def test_float32_weights_are_stored_in_16_bits_only_if_that_is_exact(cpu):
    weight = torch.randn(300, 16).bfloat16().float()
    assert cpu.pack(weight).weight.dtype == torch.bfloat16
    weight[-1, -1] = 1 + 2**-20
    assert torch.equal(run_linear(cpu, torch.eye(16), weight), weight.T)


@pytest.mark.parametrize("num_tokens", [1, 6, 7, 100])
@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
def test_compressed_weights_are_smaller_and_give_the_same_bits(cpu, num_tokens, activation):
    x = torch.randn(num_tokens, 300)
    weight = (0.05 * torch.randn(1016, 300)).bfloat16()
    packed_bytes = cpu.pack(weight, None, activation, small_batch=True).weight.nbytes
    assert (packed_bytes < 0.81 * weight.nbytes) == COMPRESSES_BFLOAT16
    compressed = run_linear(cpu, x, weight, activation=activation, small_batch=True)
    assert torch.equal(compressed, run_linear(cpu, x, weight, activation=activation))


def test_every_finite_bfloat16_survives_compression(cpu):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    finite = every_value[every_value.isfinite()]
    typical = torch.randn(4096 * 128 - len(finite)).bfloat16()
    weight = torch.cat([finite[finite.abs().argsort()], typical]).view(4096, 128)
    assert (cpu.pack(weight, small_batch=True).weight.nbytes < weight.nbytes) == COMPRESSES_BFLOAT16
    assert torch.equal(run_linear(cpu, torch.eye(128), weight, small_batch=True), weight.T.float())


def test_weights_that_would_hardly_shrink_are_not_compressed(cpu):
    sparse = (torch.randn(128, 64) * (torch.rand(128, 64) < 0.5)).bfloat16()
    assert cpu.pack(sparse, small_batch=True).weight.nbytes == sparse.nbytes


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU, Activation.QUICK_GELU])
@pytest.mark.parametrize("weight_format", QUANTIZED_FORMATS)
def test_linear_with_quantized_weights(cpu, weight_format, activation):
    weight = random_weight(weight_format, 300, 177)
    x = torch.randn(20, 177).repeat(3, 1)
    bias = torch.randn(300)

    actual = run_linear(cpu, x, weight, bias, activation)
    expected = run_linear(REFERENCE, x, weight, bias, activation)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)
    for num_tokens in (20, 1):
        assert torch.equal(run_linear(cpu, x[:num_tokens], weight, bias, activation), actual[:num_tokens])


@pytest.mark.parametrize("activation", [Activation.GELU, Activation.SWIGLU, Activation.GEGLU_TANH])
@pytest.mark.parametrize("formats", MIXED_FORMATS)
def test_projections_that_are_stored_differently_run_as_one_layer(cpu, formats, activation):
    weights = [random_weight(weight_format, 70, 96) for weight_format in formats]
    x = torch.randn(9, 96)
    bias = torch.randn(140)
    layer = pack_fused(cpu, weights, bias, activation)
    out = torch.full((9, layer.out_features), torch.nan)
    cpu.capture(lambda: cpu.linear(x, layer, out))()

    expected = run_linear(REFERENCE, x, torch.cat([weight.float() for weight in weights]), bias, activation)
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=1e-5)
    assert sum(bool(part.code_type) for part, _ in layer.parts) == 2 - formats.count("plain")


# Per-token operations


@pytest.mark.parametrize("width", [5, 64, 577])
@pytest.mark.parametrize("has_bias", [False, True])
def test_norm(cpu, width, has_bias):
    x = torch.randn(35, width) * 3 + 2
    layer = Norm(torch.randn(width), torch.randn(width) if has_bias else None, eps=0.01)

    def compute(kernels):
        out = torch.empty_like(x)
        kernels.norm(x, layer, out)
        return out

    assert_matches_reference(cpu, compute)


def test_norm_adds_to_its_output(cpu):
    x, initial = torch.randn(2, 35, 77)
    weight = torch.randn(77)
    expected = initial + x * (x.square().mean(1, keepdim=True) + 0.01).rsqrt() * weight
    for kernels in (REFERENCE, cpu):
        out = initial.clone()
        kernels.norm(x, Norm(weight, None, eps=0.01), out, add=True)
        torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("is_neox_style", [True, False])
@pytest.mark.parametrize(("head_size", "rotary_dim"), [(8, 8), (64, 64), (72, 72), (72, 18)])
def test_rotary_embedding(cpu, head_size, rotary_dim, is_neox_style):
    x = torch.randn(19, 4 * head_size)
    positions = torch.randint(50, (19,))
    cos_sin_cache = torch.randn(50, rotary_dim)

    def compute(kernels):
        buffer = x.clone()
        heads = buffer[:, : 3 * head_size]
        kernels.rotary_embedding(heads, positions, cos_sin_cache, head_size, is_neox_style=is_neox_style)
        return buffer

    assert_matches_reference(cpu, compute)


@pytest.mark.parametrize(
    "name", ["add", "multiply", "sigmoid_gate", "gelu_tanh_gate", "scale", "clamp", "soft_cap"]
)
def test_elementwise_operations_in_place_on_strided_rows(cpu, name):
    x = torch.randn(19, 50) * torch.logspace(-2, 2, 50)
    x[0, 0] = torch.nan
    constants = {"scale": [0.3], "clamp": [-0.5, 2.0], "soft_cap": [30.0]}
    operands = constants.get(name, [20 * torch.randn(19, 60)[:, :45]])
    actual = x.clone()
    expected = x.clone()
    for kernels, buffer in ((cpu, actual), (REFERENCE, expected)):
        getattr(kernels, name)(buffer[:, :45], *operands, buffer[:, :45])
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_index_select(cpu):
    x = torch.randn(40, 21)
    indices = torch.randint(40, (33,))
    out = torch.empty(33, 21)
    cpu.index_select(x, indices, out)
    assert torch.equal(out, x[indices])


# Attention and the KV cache


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_size"),
    [(9, 3, 64), (2, 2, 8), (4, 1, 72), (2, 1, 128), (64, 1, 16), (4, 2, 256), (2, 1, 512)],
)
def test_attention_over_ragged_sequences_in_shuffled_blocks(
    cpu, num_heads, num_kv_heads, head_size, is_causal
):
    batch = [
        random_sequence(query_len, kv_len, num_heads, num_kv_heads, head_size)
        for query_len, kv_len in [(1, 1), (1, 64), (1, 65), (70, 70), (23, 200), (1, 129)]
    ]
    assert_matches_reference(
        cpu, lambda kernels: run_attention(kernels, batch, num_kv_heads, head_size, is_causal=is_causal)
    )


@pytest.mark.parametrize("sliding_window", [1, 17, 100])
def test_a_sliding_window_hides_all_but_the_last_positions(cpu, sliding_window):
    sequence = random_sequence(90, 200, 4, 2, 16)
    queries, keys, values = sequence
    actual = run_attention(cpu, [sequence], 2, 16, sliding_window=sliding_window)
    expected = run_attention(REFERENCE, [sequence], 2, 16, sliding_window=sliding_window)
    torch.testing.assert_close(actual, expected)

    only_the_window = Sequence(queries[-1:], keys[-sliding_window:], values[-sliding_window:])
    torch.testing.assert_close(actual[-1:], run_attention(cpu, [only_the_window], 2, 16))

    blocks_dropped = Sequence(queries[-1:], keys[64:], values[64:])
    assert torch.equal(
        actual[-1:], run_attention(cpu, [blocks_dropped], 2, 16, sliding_window=sliding_window)
    )


@pytest.mark.parametrize("head_size", [16, 256])
def test_kv_starts_give_each_token_its_own_range(cpu, head_size):
    sequence = random_sequence(120, 200, 1, 1, head_size)
    kv_ranges = sliding_window_ranges(120, 200, sliding_window=30, image=range(100, 170))
    expected = []
    for query, (start, end) in zip(sequence.queries, kv_ranges, strict=True):
        scores = sequence.keys[start:end] @ query / head_size**0.5
        expected.append(scores.softmax(0) @ sequence.values[start:end])
    for kernels in (REFERENCE, cpu):
        # The sliding window must be ignored.
        actual = run_attention(kernels, [sequence], 1, head_size, sliding_window=5, kv_ranges=kv_ranges)
        torch.testing.assert_close(actual, torch.stack(expected), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("sliding_window", [1, 17, 100])
@pytest.mark.parametrize(("query_len", "num_dropped"), [(90, 0), (90, 128), (7, 64), (1, 192)])
def test_kv_starts_give_the_bits_of_a_sliding_window(cpu, sliding_window, query_len, num_dropped):
    sequence = random_sequence(90, 330, 4, 2, 16)
    expected = run_attention(cpu, [sequence], 2, 16, sliding_window=sliding_window)
    chunk = Sequence(
        sequence.queries[-query_len:], sequence.keys[num_dropped:], sequence.values[num_dropped:]
    )
    kv_ranges = sliding_window_ranges(query_len, 330 - num_dropped, sliding_window)
    assert torch.equal(run_attention(cpu, [chunk], 2, 16, kv_ranges=kv_ranges), expected[-query_len:])


def test_masked_positions_have_a_weight_of_exactly_zero(cpu):
    sequence = random_sequence(1, 100, 1, 1, 16)
    expected = run_attention(cpu, [sequence], 1, 16, sliding_window=19)
    sequence.values[:-19] = 1e30
    assert torch.equal(run_attention(cpu, [sequence], 1, 16, sliding_window=19), expected)


@pytest.mark.parametrize(
    "options", [{"cache_dtype": "fp8"}, {"latent_size": 70}, {"cache_dtype": "fp8", "latent_size": 64}]
)
def test_attention_over_fp8_and_mla_caches(cpu, options):
    batch = [
        random_sequence(query_len, kv_len, 4, 1, 80) for query_len, kv_len in [(1, 1), (70, 70), (3, 130)]
    ]
    actual = run_attention(cpu, batch, 1, 80, **options)
    expected = run_attention(REFERENCE, batch, 1, 80, **options)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def rounded(sequence, dtype):
    return Sequence(sequence.queries, sequence.keys.to(dtype).float(), sequence.values.to(dtype).float())


@pytest.mark.parametrize("latent_size", [0, 70])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"] if CAN_UPCAST_FLOAT16 else ["bfloat16"])
def test_a_16_bit_cache_gives_the_bits_of_rounded_keys_and_values(cpu, dtype, latent_size):
    batch = [random_sequence(query_len, 290, 1, 1, 72) for query_len in (1, 2, 3, 4, 5, 6, 7, 50)]
    actual = run_attention(CpuKernels(1, dtype), batch, 1, 72, latent_size=latent_size)
    batch = [rounded(sequence, getattr(torch, dtype)) for sequence in batch]
    assert torch.equal(actual, run_attention(cpu, batch, 1, 72, latent_size=latent_size))


def test_a_float16_cache_saturates_unless_bfloat16_stands_in(cpu):
    largest = 65504 if CAN_UPCAST_FLOAT16 else torch.tensor(1e9).bfloat16().item()
    sequence = Sequence(torch.ones(1, 2), torch.tensor([[1e9, 0.0]]), torch.tensor([[1e9, -1e9]]))
    assert run_attention(cpu, [sequence], 1, 2, cache_dtype="float16")[0].tolist() == pytest.approx(
        [largest, -largest]
    )


@pytest.mark.parametrize("head_size", [12, 64, 72, 576])
@pytest.mark.parametrize(("dtype", "max_error"), [("int16", 0.004), ("int8", 0.03)])
def test_an_integer_cache_is_near_the_reference_with_the_same_bits_in_any_batch(
    cpu, dtype, max_error, head_size
):
    batch = [random_sequence(query_len, kv_len, 2, 2, head_size) for query_len, kv_len in [(1, 1), (50, 530)]]
    batch[1].values[300:] *= 5
    actual = run_attention(cpu, batch, 2, head_size, is_causal=False, cache_dtype=dtype)
    expected = run_attention(REFERENCE, batch, 2, head_size, is_causal=False)
    assert torch.all((actual - expected).norm(dim=1) < max_error * expected.norm(dim=1))

    for count in range(1, 7):
        chunk = batch[1]._replace(queries=batch[1].queries[:count])
        alone = run_attention(CpuKernels(1), [chunk] * 4, 2, head_size, is_causal=False, cache_dtype=dtype)
        assert torch.equal(alone[:count], actual[1 : 1 + count])


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_integer_sums_do_not_overflow_when_everything_is_equal(cpu, dtype):
    sequence = Sequence(torch.ones(13, 128), torch.ones(600, 128), torch.full((600, 128), -3.0))
    actual = run_attention(cpu, [sequence], 1, 128, is_causal=False, cache_dtype=dtype)
    torch.testing.assert_close(actual, sequence.values[:13], atol=0, rtol=1e-3)
    with pytest.raises(ValueError, match="serves only attention to whole sequences"):
        run_attention(cpu, [sequence], 1, 128, cache_dtype=dtype)


@pytest.mark.parametrize("part", Sequence._fields)
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16", "int16", "int8"])
def test_a_nan_reaches_attentions_output(cpu, dtype, part):
    sequence = random_sequence(1, 300, 1, 1, 16)
    poisoned = getattr(sequence, part)
    poisoned[len(poisoned) // 3, 5] = torch.nan
    assert run_attention(cpu, [sequence], 1, 16, is_causal=False, cache_dtype=dtype).isnan().any()


@pytest.mark.parametrize("query_scale", [1, 30, 1e12])
def test_long_attention_has_the_same_bits_wherever_its_chunks_are_cut(cpu, query_scale):
    sequence = random_sequence(20, 1100, 8, 1, 16)
    sequence.queries.mul_(query_scale)
    actual = run_attention(cpu, [sequence], 1, 16, sliding_window=900)
    expected = run_attention(REFERENCE, [sequence], 1, 16, sliding_window=900)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    # The threads divide this one token's heads.
    blocks_dropped = Sequence(sequence.queries[-1:], sequence.keys[192:], sequence.values[192:])
    assert torch.equal(run_attention(cpu, [blocks_dropped], 1, 16, sliding_window=900), actual[-1:])


def test_write_kv_cache_rounds_to_fp8_as_torch_does(cpu):
    cases = fp8_rounding_cases()
    keys = torch.cat([cases, -cases])[None]
    [cache] = cpu.allocate_kv_cache(KVCacheSpec(1, 1, keys.shape[1], dtype="fp8"), num_blocks=1)
    cpu.write_kv_cache(keys, keys, torch.tensor([0]), cache)
    assert torch.equal(cache.keys[0, 0, :, 0], cast_to_fp8(keys[0]))


def test_the_kv_cache_takes_no_memory_until_it_is_used(cpu):
    def resident_mib():
        return psutil.Process().memory_info().rss / 2**20

    spec = KVCacheSpec(30, 3, 64)
    before = resident_mib()
    caches = cpu.allocate_kv_cache(spec, num_blocks=2**30 // cpu.block_bytes(spec))
    keys, values = torch.ones(2, 100, 192)
    for cache in caches:
        cpu.write_kv_cache(keys, values, torch.arange(100), cache)
    assert resident_mib() - before < 32


# The back end as a whole


def test_a_token_has_the_same_bits_in_any_batch_on_any_number_of_threads(cpu):
    single_threaded = CpuKernels(threads=1)
    x = torch.randn(150, 1500)
    weight = torch.randn(200, 1500).bfloat16()
    sequence = random_sequence(150, 150, 9, 3, 64)
    other_sequence = random_sequence(3, 40, 9, 3, 64)
    batched_linear = run_linear(cpu, x, weight, activation=Activation.SWIGLU)
    batched_attention = run_attention(cpu, [other_sequence, sequence], 3, 64)[3:]
    for start, end in [(0, 1), (15, 16), (63, 65), (77, 100), (149, 150)]:
        chunk_linear = run_linear(single_threaded, x[start:end], weight, activation=Activation.SWIGLU)
        assert torch.equal(chunk_linear, batched_linear[start:end])
        chunk = Sequence(sequence.queries[start:end], sequence.keys[:end], sequence.values[:end])
        assert torch.equal(run_attention(single_threaded, [chunk], 3, 64), batched_attention[start:end])


def test_captured_calls_replay_in_order_on_new_contents():
    oversubscribed = CpuKernels(threads=8)
    roll_by_one = oversubscribed.pack(torch.eye(192).roll(1, 0))
    first, second = torch.empty(2, 7, 192)

    def launch():
        for _ in range(25):
            oversubscribed.linear(first, roll_by_one, second)
            oversubscribed.linear(second, roll_by_one, first)

    replay = oversubscribed.capture(launch)
    for iteration in range(100):
        oversubscribed.halve_threads(iteration % 3 == 0)
        x = torch.randn(7, 192)
        first.copy_(x)
        replay()
        assert torch.equal(first, x.roll(50, 1))


def test_an_operand_of_the_wrong_shape_is_refused(cpu):
    with pytest.raises(ValueError, match="expected 3 rows of 8"):
        cpu.linear(torch.randn(3, 4), cpu.pack(torch.randn(8, 4)), torch.empty(2, 8))
