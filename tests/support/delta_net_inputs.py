"""Random operands for the gated delta net's kernels, and a driver that runs steps on any back end."""

from dataclasses import dataclass

import torch

from support.kernel_inputs import copy_to
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.interface import AttentionMetadata, GatedDeltaRule, Norm, PagedState
from triptych.models.specs import GatedDeltaNetSpec

_FIRST_OFFSET = 48
"""The elements of each state that belong to an earlier layer."""


@dataclass(frozen=True)
class RandomDeltaNet:
    """A layer's parameters, and for each sequence the projections of its tokens: [qkv, z, b, a]."""

    spec: GatedDeltaNetSpec
    conv_weight: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    norm_weight: torch.Tensor
    sequences: list[torch.Tensor]

    @property
    def widths(self):
        """The widths of a token's qkv, z and ba."""
        spec = self.spec
        return spec.conv_dim, spec.num_value_heads * spec.value_head_dim, 2 * spec.num_value_heads


def random_delta_net(sizes, lengths, dtype=torch.float32):
    """`sizes` are the first five fields of the spec. Values are rounded to `dtype`."""
    spec = GatedDeltaNetSpec(*sizes, norm_eps=1e-4)
    width = spec.conv_dim + spec.num_value_heads * (spec.value_head_dim + 2)
    return RandomDeltaNet(
        spec,
        conv_weight=torch.randn(spec.conv_kernel_size, spec.conv_dim).to(dtype).float(),
        # From heads that remember all the tokens to heads that forget at once.
        a_log=torch.linspace(-5, 3, spec.num_value_heads),
        dt_bias=torch.randn(spec.num_value_heads),
        norm_weight=torch.randn(spec.value_head_dim).to(dtype).float(),
        sequences=[torch.randn(length, width).to(dtype).float() for length in lengths],
    )


def run_steps(kernels, net, steps, block_floats, num_padding=0):
    """Returns each sequence's outputs. A step maps the index of each of its sequences to a number of tokens.

    `num_padding` tokens are added to each step that has one token a sequence, as in a CUDA graph.
    """
    spec = net.spec
    tail_size, matrices_size = spec.state_sizes(tp_size=1)
    num_state_blocks = cdiv(_FIRST_OFFSET + tail_size + matrices_size, block_floats)
    block_tables = torch.randperm((len(net.sequences) + 1) * num_state_blocks).view(-1, num_state_blocks)
    # Whatever an earlier request left in a block must not matter.
    blocks = torch.full((block_tables.numel(), block_floats), torch.nan).to(kernels.device)
    tails = PagedState(blocks, _FIRST_OFFSET)
    matrices = PagedState(blocks, _FIRST_OFFSET + tail_size)
    layer = GatedDeltaRule(
        num_key_heads=spec.num_key_heads,
        key_head_dim=spec.key_head_dim,
        decay_rates=net.a_log.exp().to(kernels.device),
        dt_bias=net.dt_bias.to(kernels.device),
        norm=Norm(copy_to(kernels, net.norm_weight), None, spec.norm_eps),
    )

    outputs = [[] for _ in net.sequences]
    for step in steps:
        tokens = [
            (index, len(outputs[index]) + offset) for index, count in step.items() for offset in range(count)
        ]
        is_decode = len(tokens) == len(step)
        # A padding token names the first block table, as the real token before it may.
        padded = tokens + [(0, -1)] * (num_padding if is_decode else 0)
        attn_metadata = AttentionMetadata(
            seq_indices=copy_to(kernels, torch.tensor([index for index, _ in padded])),
            kv_lens=copy_to(kernels, torch.tensor([position + 1 for _, position in padded])),
            block_tables=copy_to(kernels, block_tables),
            max_query_len=int(is_decode),
        )
        inputs = torch.stack([net.sequences[index][position] for index, position in padded])
        conv_input, z, ba = copy_to(kernels, inputs).split(net.widths, dim=1)
        qkv = conv_input.new_zeros(conv_input.shape)
        out = z.new_empty(z.shape)
        kernels.causal_conv1d(conv_input, copy_to(kernels, net.conv_weight), tails, attn_metadata, qkv)
        kernels.gated_delta_rule(qkv, ba, z, layer, matrices, attn_metadata, out)
        for (index, _), row in zip(tokens, out.float().cpu(), strict=False):
            outputs[index].append(row)

    states = blocks.cpu()[block_tables].flatten(1)
    assert states[-1].isnan().all(), "an unused block was written"
    assert states[:, :_FIRST_OFFSET].isnan().all(), "the layer before was written"
    assert states[:, matrices.offset + matrices_size :].isnan().all(), "the layer after was written"
    return [torch.stack(rows) for rows in outputs]
