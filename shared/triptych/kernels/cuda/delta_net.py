"""The gated delta net on a GPU, in plain torch and float32. Sequences of equal length run as one batch."""

import torch
from torch import Tensor

from triptych.kernels.cuda.attention_metadata import CudaAttentionMetadata
from triptych.kernels.interface import GatedDeltaRule, PagedState
from triptych.kernels.reference_delta_net import (
    SequenceStates,
    convolve_sequences,
    delta_rule_inputs,
    gated_norm,
)

_CHUNK_TOKENS = 64
"""The number of a sequence's tokens that update its state together."""


def causal_conv1d(
    x: Tensor, weight: Tensor, state: PagedState, attn_metadata: CudaAttentionMetadata, out: Tensor
) -> None:
    """Implements `Kernels.causal_conv1d`."""
    for tokens in attn_metadata.equal_length_batches:
        convolve_sequences(x, weight, state, attn_metadata, tokens, out)


def gated_delta_rule(
    qkv: Tensor,
    ba: Tensor,
    z: Tensor,
    layer: GatedDeltaRule,
    state: PagedState,
    attn_metadata: CudaAttentionMetadata,
    out: Tensor,
) -> None:
    """Implements `Kernels.gated_delta_rule`."""
    queries, keys, values, betas, log_decays = delta_rule_inputs(qkv, ba, layer)
    outputs = torch.zeros_like(values)
    for tokens in attn_metadata.equal_length_batches:
        states = SequenceStates(state, attn_metadata, tokens[:, 0], layer.state_shape)
        matrices = states.values
        for chunk in tokens.split(_CHUNK_TOKENS, dim=1):
            inputs = [each[chunk].transpose(1, 2) for each in (queries, keys, values, betas, log_decays)]
            chunk_outputs, matrices = _run_chunk(matrices, *inputs)
            outputs[chunk] = chunk_outputs.transpose(1, 2)
        states.write(matrices)
    out.copy_(gated_norm(outputs, z, layer))


def _run_chunk(
    matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a chunk's outputs and the matrices after it. Inputs are [num_seqs, num_heads, length, n].

    A token's update depends linearly on those of the tokens before it, so one triangular system gives all.
    """
    log_decays = log_decays.cumsum(dim=2)
    decays_from_start = log_decays.exp()
    # The decay from token j to token i. The upper triangle may overflow before it is cleared.
    decays_between = (log_decays - log_decays.mT).exp().tril()
    updates = betas * (values - decays_from_start * (keys @ matrices))
    if keys.shape[2] > 1:
        interactions = betas * (keys @ keys.mT) * decays_between
        updates = torch.linalg.solve_triangular(interactions, updates, upper=False, unitriangular=True)
    outputs = decays_from_start * (queries @ matrices) + (queries @ keys.mT * decays_between) @ updates
    decays_to_end = decays_between[:, :, -1:]
    return outputs, decays_from_start[:, :, -1:] * matrices + (keys.mT * decays_to_end) @ updates
