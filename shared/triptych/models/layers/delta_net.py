"""The gated delta net: a token mixer that keeps a state of fixed size in place of keys and values."""

import torch
from torch import Tensor

from triptych.kernels.interface import GatedDeltaRule, PagedState
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import GatedDeltaNetSpec


class GatedDeltaNet:
    """A gated delta net with Qwen3.5's tensor names. Tensor-parallel ranks split its heads."""

    def __init__(
        self, loader: WeightLoader, spec: GatedDeltaNetSpec, hidden_size: int, cache: CacheLocation
    ) -> None:
        loader = loader.child(spec.name)
        self._kernels = loader.kernels
        self._cache = cache
        self._tail_size, _ = spec.state_sizes(loader.tp_group.size)
        num_heads = spec.num_value_heads
        value_size = num_heads * spec.value_head_dim

        channels = _channel_shards(loader, spec)
        qkv_weight = loader.weight("in_proj_qkv", spec.conv_dim, hidden_size)
        self.in_proj_qkv = loader.pack([qkv_weight[rows] for rows in channels])
        self.in_proj_z = loader.linear({"in_proj_z": value_size}, hidden_size, parallel="column")
        # Quantized checkpoints leave these two as they are, so they are not fused with the others.
        self.in_proj_ba = loader.unquantized.linear(
            {"in_proj_b": num_heads, "in_proj_a": num_heads}, hidden_size, parallel="column"
        )
        self.out_proj = loader.linear({"out_proj": hidden_size}, value_size, parallel="row")

        conv_weight = loader.parameter("conv1d.weight", spec.conv_dim, 1, spec.conv_kernel_size)
        self._conv_weight = torch.cat([conv_weight[rows, 0] for rows in channels]).T.contiguous()
        heads = loader.tp_group.shard(num_heads)
        # In float32 whatever the activations' type, since a decay compounds over a whole sequence.
        decay_rates = loader.tensor("A_log", num_heads).float().exp()
        dt_bias = loader.tensor("dt_bias", num_heads)
        self._delta_rule = GatedDeltaRule(
            num_key_heads=int(spec.num_key_heads) // loader.tp_group.size,
            key_head_dim=int(spec.key_head_dim),
            decay_rates=decay_rates[heads].to(self._kernels.device),
            dt_bias=dt_bias[heads].to(self._kernels.device, torch.float32, copy=True),
            norm=loader.rms_norm("norm", spec.value_head_dim, spec.norm_eps),
        )

    def forward(self, x: Tensor, batch: ForwardBatch, workspace: Workspace, out: Tensor, add: bool) -> None:
        """Writes the output for normalized hidden states `x` to `out`, or with `add` adds it there."""
        kernels = self._kernels
        num_tokens = len(x)
        attn_metadata = batch.attn_metadata[self._cache.group]
        assert batch.state_blocks is not None
        tails = PagedState(batch.state_blocks, self._cache.state_offset)
        matrices = PagedState(batch.state_blocks, self._cache.state_offset + self._tail_size)

        conv_input = workspace.get("conv_input", num_tokens, self.in_proj_qkv.out_features)
        z = workspace.get("z", num_tokens, self.in_proj_z.out_features)
        ba = workspace.get("ba", num_tokens, self.in_proj_ba.out_features)
        kernels.linear(x, self.in_proj_qkv, conv_input)
        kernels.linear(x, self.in_proj_z, z)
        kernels.linear(x, self.in_proj_ba, ba)

        qkv = workspace.get("qkv", *conv_input.shape)
        kernels.causal_conv1d(conv_input, self._conv_weight, tails, attn_metadata, qkv)
        attn_output = workspace.get("attn_output", *z.shape)
        kernels.gated_delta_rule(qkv, ba, z, self._delta_rule, matrices, attn_metadata, attn_output)
        kernels.linear(attn_output, self.out_proj, out, add=add)


def _channel_shards(loader: WeightLoader, spec: GatedDeltaNetSpec) -> list[slice]:
    """This rank's channels of the convolution: its queries, its keys and its values."""
    key_size = int(spec.num_key_heads * spec.key_head_dim)
    value_size = int(spec.num_value_heads * spec.value_head_dim)
    shards = []
    for start, size in ((0, key_size), (key_size, key_size), (2 * key_size, value_size)):
        shard = loader.tp_group.shard(size)
        shards.append(slice(start + shard.start, start + shard.stop))
    return shards
