"""The gated delta net's operations in plain torch, one sequence and one token at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import L2_NORM_EPS, AttentionMetadata, GatedDeltaRule, PagedState


class SequenceStates:
    """One part of the states of several sequences, read from their blocks into a float32 tensor."""

    def __init__(
        self,
        state: PagedState,
        attn_metadata: AttentionMetadata,
        first_tokens: Tensor,
        shape: tuple[int, ...],
    ) -> None:
        """`first_tokens` is [num_seqs]: the index in the batch of each sequence's first token."""
        size = math.prod(shape)
        block_floats = state.blocks.shape[1]
        # A page of this size crosses the edge of neither a block nor the part.
        page_size = math.gcd(block_floats, state.offset, size)
        page_starts = torch.arange(state.offset, state.offset + size, page_size, device=first_tokens.device)
        block_tables = attn_metadata.block_tables[attn_metadata.seq_indices[first_tokens]]
        self._pages = state.blocks.unflatten(1, (-1, page_size))
        self._index = (block_tables[:, page_starts // block_floats], page_starts % block_floats // page_size)
        self._kv_lens = attn_metadata.kv_lens[first_tokens][:, None, None]
        self._stored = self._pages[self._index]
        self.values = self._stored.masked_fill(self._kv_lens == 1, 0).view(len(first_tokens), *shape)
        """[num_seqs, *shape] The states before the sequences' first tokens."""

    def write(self, values: Tensor) -> None:
        """Stores the states after the sequences' last tokens."""
        is_padding = self._kv_lens == 0
        self._pages[self._index] = torch.where(is_padding, self._stored, values.reshape(self._stored.shape))


def causal_conv1d(
    x: Tensor, weight: Tensor, state: PagedState, attn_metadata: AttentionMetadata, out: Tensor
) -> None:
    """Implements `Kernels.causal_conv1d`."""
    for tokens in _sequences(attn_metadata):
        convolve_sequences(x, weight, state, attn_metadata, tokens[None], out)


def convolve_sequences(
    x: Tensor,
    weight: Tensor,
    state: PagedState,
    attn_metadata: AttentionMetadata,
    tokens: Tensor,
    out: Tensor,
) -> None:
    """Convolves sequences of equal length, whose tokens' indices in the batch are [num_seqs, length]."""
    kernel_size, num_channels = weight.shape
    length = tokens.shape[1]
    tails = SequenceStates(state, attn_metadata, tokens[:, 0], (kernel_size - 1, num_channels))
    inputs = torch.cat([tails.values, x[tokens].float()], dim=1)
    sums = inputs[:, :length] * weight[0]
    for tap in range(1, kernel_size):
        sums += inputs[:, tap : tap + length] * weight[tap]
    out[tokens] = functional.silu(sums).to(out.dtype)
    tails.write(inputs[:, length:])


def gated_delta_rule(
    qkv: Tensor,
    ba: Tensor,
    z: Tensor,
    layer: GatedDeltaRule,
    state: PagedState,
    attn_metadata: AttentionMetadata,
    out: Tensor,
) -> None:
    """Implements `Kernels.gated_delta_rule`."""
    queries, keys, values, betas, log_decays = delta_rule_inputs(qkv, ba, layer)
    outputs = torch.empty_like(values)
    for tokens in _sequences(attn_metadata):
        states = SequenceStates(state, attn_metadata, tokens[:1], layer.state_shape)
        matrices = states.values[0]
        for token in tokens:
            key = keys[token, :, :, None]
            matrices = matrices * log_decays[token, :, :, None].exp()
            error = values[token] - (key * matrices).sum(dim=1)
            matrices = matrices + key * (betas[token] * error)[:, None]
            outputs[token] = (queries[token, :, :, None] * matrices).sum(dim=1)
        states.write(matrices)
    out.copy_(gated_norm(outputs, z, layer))


def delta_rule_inputs(qkv: Tensor, ba: Tensor, layer: GatedDeltaRule) -> tuple[Tensor, ...]:
    """Returns the queries, keys, values, betas and log decays, each float32 [num_tokens, value heads, n]."""
    num_value_heads, key_head_dim, value_head_dim = layer.state_shape
    key_size = layer.num_key_heads * key_head_dim
    heads = qkv[:, : 2 * key_size].float().unflatten(1, (-1, 1, key_head_dim))
    heads = heads * torch.rsqrt(heads.square().sum(dim=3, keepdim=True) + L2_NORM_EPS)
    heads = heads.expand(-1, -1, num_value_heads // layer.num_key_heads, -1).flatten(1, 2)
    queries, keys = heads.chunk(2, dim=1)
    values = qkv[:, 2 * key_size :].float().unflatten(1, (-1, value_head_dim))
    b, a = ba.float().chunk(2, dim=1)
    log_decays = -layer.decay_rates * functional.softplus(a + layer.dt_bias)
    return queries * key_head_dim**-0.5, keys, values, b.sigmoid()[:, :, None], log_decays[:, :, None]


def gated_norm(outputs: Tensor, z: Tensor, layer: GatedDeltaRule) -> Tensor:
    """Normalizes float32 [num_tokens, num_heads, head_dim] outputs, and multiplies them by silu(z)."""
    normalized = functional.rms_norm(outputs, outputs.shape[2:], layer.norm.weight.float(), layer.norm.eps)
    return normalized.flatten(1) * functional.silu(z.float())


def _sequences(attn_metadata: AttentionMetadata) -> Iterator[Tensor]:
    """Yields the indices in the batch of each sequence's tokens."""
    for seq_index in attn_metadata.seq_indices.unique():
        yield (attn_metadata.seq_indices == seq_index).nonzero()[:, 0]
