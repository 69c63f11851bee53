"""The bytes of the CPU's panels, against their layouts written in plain torch and NumPy."""

import numpy as np
import pytest
import torch

from triptych.kernels.cpu import gemm, packing
from triptych.kernels.cpu.backend import CpuKernels
from triptych.kernels.cpu.target import CAN_UPCAST_FLOAT16, LANES, NR
from triptych.kernels.interface import Activation

PLAIN_AND_GATED = [Activation.NONE, Activation.SWIGLU]


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


def reference_panels(weight, activation):
    """Returns [num_panels, in_features, NR]."""
    chunks = packing.split_into_panels(weight, 2 if activation.is_gated else 1)
    panels = torch.cat(list(chunks)).transpose(1, 2)
    return (packing.pair_columns(panels) if weight.dtype == torch.bfloat16 else panels).contiguous()


def reference_compress(panel, base_exponent):
    """Returns the bytes of one compressed panel."""
    flags = bytearray()
    quads = bytearray()
    for quad in panel.view(torch.uint16).numpy().reshape(-1, 4, 2 * LANES):
        first, second, third, fourth = shifted = quad - np.uint16(base_exponent)
        flags.append(bool((shifted & 0x7800).any()))
        first |= (fourth & 0x000F) << 11
        second |= (fourth & 0x00F0) << 7
        third |= (fourth & 0x0700) << 3 | (fourth & 0x8000) >> 1
        quads += (quad if flags[-1] else shifted[:3]).tobytes()
    return flags + bytes(-len(flags) % (4 * LANES)) + quads


def scattered(weight):
    """Returns a weight's rows as parts that lie differently in memory: wider rows, columns, and packed."""
    first, second, third = weight.tensor_split([5, len(weight) // 2 + 3])
    return [torch.cat([first, first], dim=1)[:, : weight.shape[1]], second.T.contiguous().T, third]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", PLAIN_AND_GATED)
@pytest.mark.parametrize("in_features", [1, 7, 128, 301])
def test_plain_panels_have_the_reference_layout(cpu, dtype, activation, in_features):
    weight = torch.randn(2 * NR + 6, in_features).to(dtype)
    is_upcast = dtype == torch.float16 and not CAN_UPCAST_FLOAT16
    expected = reference_panels(weight.float() if is_upcast else weight, activation)
    assert torch.equal(cpu.pack(weight, None, activation).weight, expected)
    assert torch.equal(cpu.pack(scattered(weight), None, activation).weight, expected)


@pytest.mark.parametrize("activation", PLAIN_AND_GATED)
@pytest.mark.parametrize("in_features", [128, 300])
def test_compressed_panels_have_the_reference_layout(cpu, monkeypatch, activation, in_features):
    monkeypatch.setattr(packing, "COMPRESSES_BFLOAT16", True)
    weight = (0.05 * torch.randn(12 * NR - 2, in_features)).bfloat16()
    # Outliers on both sides of the range, the last of them in a panel's last quad.
    weight[0, 0] = 1e30
    weight[NR + 1, -1] = 0

    layer = cpu.pack(scattered(weight), None, activation, small_batch=True)
    assert layer.weight_format == gemm.COMPRESSED_BFLOAT16
    assert layer.base_exponent == cpu.pack(weight, None, activation, small_batch=True).base_exponent
    expected = [
        reference_compress(each, layer.base_exponent) for each in reference_panels(weight, activation)
    ]
    assert layer.panel_offsets.diff().tolist() == list(map(len, expected))
    assert layer.weight.numpy().tobytes() == b"".join(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("integer_bits", [8, 4])
@pytest.mark.parametrize("in_features", [128, 100])
def test_integer_panels_do_not_depend_on_how_the_weight_is_stored(cpu, dtype, integer_bits, in_features):
    weight = torch.randn(1030, in_features).to(dtype)
    expected = cpu.pack(weight.float(), None, Activation.SWIGLU, integer_bits=integer_bits)
    layer = cpu.pack(scattered(weight), None, Activation.SWIGLU, integer_bits=integer_bits)
    assert torch.equal(layer.weight, expected.weight)


def test_parts_of_different_dtypes_keep_their_values(cpu):
    parts = [torch.randn(5, 24).bfloat16(), torch.randn(9, 24)]
    assert torch.equal(cpu.pack(parts).weight, reference_panels(torch.cat(parts), Activation.NONE))
