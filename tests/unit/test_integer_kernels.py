"""Integer products on the CPU back end, against their rounding in plain torch and against exact products."""

import dataclasses

import pytest
import torch

from support.kernel_inputs import QUANTIZED_FORMATS, random_weight
from triptych.kernels.cpu.backend import CpuKernels
from triptych.kernels.interface import Activation
from triptych.kernels.quantization import CodeType, QuantizedWeight
from triptych.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
SHAPES = [(1, 64, 128), (5, 33, 70), (16, 7, 2), (203, 1100, 1094)]


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


def multiply(kernels, x, weight, num_bits, bias=None, activation=Activation.NONE):
    layer = kernels.pack(weight, bias, activation, integer_bits=num_bits)
    out = torch.linspace(-1, 1, layer.out_features).repeat(len(x), 1)
    kernels.linear(x, layer, out)
    return out


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_matches_reference(cpu, *arguments):
    # A value halfway between two codes may round either way, which moves one row or column a little.
    errors = (multiply(cpu, *arguments) - multiply(REFERENCE, *arguments)).abs()
    assert errors.quantile(0.8) < 1e-5
    assert errors.max() < 0.1


def int4_weight(shape, group_size, has_zero_points):
    codes = torch.randint(-8, 8, shape, dtype=torch.int8).view(torch.uint8)
    scales = (torch.rand(shape[0], -(-shape[1] // group_size)) / 4 / shape[1] ** 0.5).bfloat16().float()
    offsets = -scales * torch.randint(-8, 8, scales.shape) if has_zero_points else None
    return QuantizedWeight(codes, CodeType.INT4, group_size, scales, offsets)


@pytest.mark.parametrize("num_bits", [8, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
@pytest.mark.parametrize(("num_tokens", "in_features", "out_features"), SHAPES)
def test_weights_made_at_load(cpu, num_bits, dtype, activation, num_tokens, in_features, out_features):
    x = torch.randn(num_tokens, in_features + 3)[:, :in_features]
    weight = (torch.randn(out_features, in_features) / in_features**0.5).to(dtype)
    assert_matches_reference(cpu, x, weight, num_bits, torch.randn(out_features), activation)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("group_size", [32, 128, 1100])
@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
def test_a_checkpoints_4bit_codes_are_multiplied_as_they_are(cpu, has_zero_points, group_size, activation):
    weight = int4_weight((150, 1100), group_size, has_zero_points)
    assert_matches_reference(cpu, torch.randn(9, 1100), weight, 4, None, activation)
    torch.testing.assert_close(multiply(cpu, torch.eye(1100), weight, 4), weight.float().T, atol=1e-6, rtol=0)
    assert cpu.pack(weight, integer_bits=4).weight.nbytes < 0.7 * 192 * 1100


@pytest.mark.parametrize("weight_format", QUANTIZED_FORMATS)
@pytest.mark.parametrize("num_bits", [8, 4])
def test_any_other_quantized_weight_loses_only_what_8_bits_do(cpu, weight_format, num_bits):
    x = torch.randn(9, 200)
    weight = random_weight(weight_format, 70, 200)
    assert_matches_reference(cpu, x, weight, num_bits)
    assert relative_error(multiply(cpu, x, weight, num_bits), x @ weight.float().T) < 0.012


@pytest.mark.parametrize(("num_bits", "max_error"), [(8, 0.008), (4, 0.083)])
def test_the_error_stays_small_beside_a_large_input(cpu, num_bits, max_error):
    """Without the rotation, the large input's scale would round the others in its group to nothing."""
    x = torch.randn(50, 256)
    x[:, 7] = 100
    weight = torch.randn(300, 256)
    assert relative_error(multiply(cpu, x, weight, num_bits), x @ weight.T) < max_error


def test_4bit_columns_that_are_small_get_finer_steps(cpu):
    weight = torch.randn(600, 128)
    weight[:, :4] /= 10
    x = torch.randn(50, 128)
    x[:, :4] *= 10
    assert_matches_reference(cpu, x, weight, 4)
    # With equal steps for all columns the error is 0.16.
    assert relative_error(multiply(cpu, x, weight, 4), x @ weight.T) < 0.09


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_overflow_nothing(cpu, sign):
    # The rotation turns a single value into a group of equal ones.
    x = torch.zeros(3, 128)
    x[:, ::64] = sign
    for num_bits in (8, 4):
        assert relative_error(multiply(cpu, x, x.abs(), num_bits), x @ x.abs().T) < 0.02
    weight = int4_weight((3, 128), 32, has_zero_points=False)
    weight = dataclasses.replace(weight, codes=torch.full((3, 128), 7, dtype=torch.uint8))
    x = torch.full((3, 128), float(sign))
    assert relative_error(multiply(cpu, x, weight, 4), x @ weight.float().T) < 0.01


@pytest.mark.parametrize("num_bits", [8, 4])
def test_bits_do_not_depend_on_batch_or_threads(cpu, num_bits):
    x = torch.randn(61, 300)
    weight = torch.randn(200, 300)
    together = multiply(cpu, x, weight, num_bits)
    one_thread = CpuKernels(threads=1)
    for batch_size in (1, 2, 3, 5, 13):
        batches = [multiply(one_thread, batch, weight, num_bits) for batch in x.split(batch_size)]
        assert torch.equal(torch.cat(batches), together)


@pytest.mark.parametrize("num_bits", [8, 4])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so_in_its_own_token(cpu, num_bits, value):
    x = torch.randn(3, 128)
    x[0] = 0
    x[1, 70] = value
    weight = torch.randn(20, 128)
    weight[4] = 0
    for each in (weight, int4_weight((20, 128), 32, has_zero_points=True)):
        out = multiply(cpu, x, each, num_bits)
        assert not out[0].any()
        assert not out[1].isfinite().any()
        assert out[2].isfinite().all()
    assert multiply(cpu, x, weight, num_bits)[2, 4].abs() < 1e-15
    weight[9, 3] = value
    assert multiply(cpu, x, weight, num_bits)[2].isfinite().tolist() == [index != 9 for index in range(20)]


@pytest.mark.parametrize("num_bits", [8, 4])
def test_experts_in_a_captured_pass(cpu, num_bits):
    layers = [
        cpu.pack(torch.randn(80, 100), None, Activation.SWIGLU, integer_bits=num_bits) for _ in range(4)
    ]
    experts = cpu.group_experts(layers)
    x = torch.zeros(30, 100)
    counts = torch.tensor([30, 0, 0, 0])
    out = torch.empty(30, 40)
    replay = cpu.capture(lambda: cpu.grouped_linear(x, experts, counts, out))
    x.normal_()
    counts[:] = torch.tensor([1, 0, 20, 9])
    replay()
    expected = torch.empty(30, 40)
    for layer, rows, target in zip(
        layers, x.split([1, 0, 20, 9]), expected.split([1, 0, 20, 9]), strict=True
    ):
        cpu.linear(rows, layer, target)
    assert torch.equal(out, expected)
