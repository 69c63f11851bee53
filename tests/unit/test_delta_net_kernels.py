"""The gated delta net's CPU kernels against the reference, and the reference against transformers."""

import pytest
import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from support.delta_net_inputs import random_delta_net, run_steps
from triptych.kernels.cpu.backend import CpuKernels
from triptych.kernels.reference import ReferenceKernels

LENGTHS = [40, 5, 12]
MIXED_STEPS = [{0: 1, 2: 9}, {2: 1, 0: 2, 1: 3}, {1: 1, 0: 1, 2: 1}, {1: 1, 0: 36, 2: 1}]


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


def transformers_outputs(net, sequence):
    """Runs transformers' layer with projections that only pick their columns of `sequence`."""
    spec = net.spec
    config = Qwen3_5TextConfig(
        hidden_size=sequence.shape[1],
        linear_num_key_heads=spec.num_key_heads,
        linear_num_value_heads=spec.num_value_heads,
        linear_key_head_dim=spec.key_head_dim,
        linear_value_head_dim=spec.value_head_dim,
        linear_conv_kernel_dim=spec.conv_kernel_size,
        rms_norm_eps=spec.norm_eps,
    )
    layer = Qwen3_5GatedDeltaNet(config, layer_idx=0)
    layer.out_proj = torch.nn.Identity()
    qkv, z, ba = torch.eye(sequence.shape[1]).split(net.widths)
    b, a = ba.chunk(2)
    weights = {"in_proj_qkv": qkv, "in_proj_z": z, "in_proj_b": b, "in_proj_a": a}
    weights |= {"conv1d": net.conv_weight.T[:, None], "norm": net.norm_weight}
    parameters = {f"{name}.weight": weight for name, weight in weights.items()}
    layer.load_state_dict(parameters | {"A_log": net.a_log, "dt_bias": net.dt_bias})
    with torch.no_grad():
        return layer(sequence[None])[0]


def test_the_reference_matches_transformers():
    net = random_delta_net((2, 6, 24, 20, 4), LENGTHS)
    actual = run_steps(ReferenceKernels(), net, MIXED_STEPS, block_floats=112)
    expected = [transformers_outputs(net, sequence) for sequence in net.sequences]
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize(
    ("sizes", "block_floats"),
    [
        pytest.param((2, 4, 128, 128, 4), 98304, id="published heads"),
        pytest.param((2, 4, 64, 64, 4), 2512, id="strips across blocks"),
        pytest.param((3, 6, 21, 37, 3), 16, id="odd sizes in tiny blocks"),
        pytest.param((1, 2, 8, 5, 1), 4096, id="no tail"),
    ],
)
def test_the_cpu_matches_the_reference(cpu, sizes, block_floats):
    net = random_delta_net(sizes, LENGTHS)
    expected = run_steps(ReferenceKernels(), net, MIXED_STEPS, block_floats)
    torch.testing.assert_close(run_steps(cpu, net, MIXED_STEPS, block_floats), expected, atol=5e-5, rtol=5e-5)


def test_saturated_gates_give_finite_outputs(cpu):
    net = random_delta_net((2, 4, 16, 16, 4), LENGTHS)
    for sequence in net.sequences:
        sequence[:, -net.widths[2] :] *= 500
    expected = run_steps(ReferenceKernels(), net, MIXED_STEPS, 256)
    torch.testing.assert_close(run_steps(cpu, net, MIXED_STEPS, 256), expected, atol=5e-5, rtol=5e-5)


def test_a_token_has_the_same_bits_in_any_chunk_batch_block_and_number_of_threads(cpu):
    net = random_delta_net((2, 4, 64, 72, 4), LENGTHS)
    whole = run_steps(cpu, net, [dict(enumerate(LENGTHS))], block_floats=98304)
    one_by_one = [{index: 1} for index, length in enumerate(LENGTHS) for _ in range(length)]
    for steps, block_floats in ((MIXED_STEPS, 2512), (one_by_one, 16)):
        chunked = run_steps(CpuKernels(threads=1), net, steps, block_floats)
        torch.testing.assert_close(chunked, whole, atol=0, rtol=0)
