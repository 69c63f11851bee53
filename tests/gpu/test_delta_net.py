"""The gated delta net on the GPU back end against the reference one."""

import pytest
import torch

from support.delta_net_inputs import random_delta_net, run_steps
from triptych.kernels.cuda.backend import CudaKernels
from triptych.kernels.reference import ReferenceKernels

SIZES = (2, 4, 16, 24, 4)


def assert_matches_reference(dtype, lengths, steps, num_padding=0):
    net = random_delta_net(SIZES, lengths, dtype)
    actual = run_steps(CudaKernels(dtype), net, steps, block_floats=208, num_padding=num_padding)
    expected = run_steps(ReferenceKernels(), net, steps, block_floats=208)
    # The norm magnifies the rounding of the convolution's output where a head's output is small.
    tolerance = 2e-4 if dtype == torch.float32 else 32 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def test_prompts_and_decodes_in_one_step(gpu, dtype):
    steps = [{0: 1, 1: 3, 2: 3}, {2: 1, 0: 70, 1: 1}, {1: 1, 2: 1, 0: 1}]
    assert_matches_reference(dtype, [72, 5, 5], steps)


@pytest.mark.parametrize("num_seqs", [2, 17])
def test_padding_tokens_change_no_state(gpu, num_seqs):
    steps = [dict.fromkeys(range(num_seqs), 1)] * 2
    assert_matches_reference(torch.float32, [2] * num_seqs, steps, num_padding=16)
