"""Qwen-VL's tower: a ViT with 2D RoPE over a whole image of any size, then an MLP that merges patches.

In Qwen2.5-VL most layers use window attention, in which a patch attends only within a square of the image.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from triptych.kernels.interface import Activation
from triptych.models.families.qwen_vl import vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.rotary import inverse_frequencies
from triptych.models.llama import rope_parameters
from triptych.models.specs import MLPSpec, RopeSpec
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass
from triptych.models.towers.transformer import VariableLengthTransformer, apply_layers, apply_layers_in_chunks
from triptych.models.towers.vit import patchify, timm_layer, vit_mlp

# The attention groups of the layers.
_FULL_ATTENTION = 0
_WINDOW_ATTENTION = 1


class QwenTower(Tower):
    """Encodes "pixel_values" of [1, 3, height, width]. A square of patches makes one output token."""

    max_num_seqs = 1

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        hidden_size = config["hidden_size"]
        patch_size = config["patch_size"]
        merge_size = config["spatial_merge_size"]
        loader = loader.child("visual")
        self._kernels = loader.kernels
        self._patch_size = int(patch_size)
        self._merge_size = int(merge_size)
        # The side of an output token in pixels, and the side of an attention window in output tokens.
        token_size = self._patch_size * self._merge_size
        self._window_size = int(config["window_size"]) // token_size

        max_patches = family.modalities["image"].tower.max_sequence_length
        max_size = max(round(max_patches**0.5) // self._merge_size, 2) * token_size
        pixel_values = InputSpec(
            min_shape=(3, token_size, token_size), max_shape=(3, max_size, max_size), size_multiple=token_size
        )
        self.input_specs = {"pixel_values": pixel_values}

        # The model takes an image as a video of equal frames, so the frames' weights can be summed.
        conv3d_weight = loader.tensor(
            "patch_embed.proj.weight", hidden_size, 3, config["temporal_patch_size"], patch_size, patch_size
        )
        self._patch_embedding = loader.unquantized.pack([conv3d_weight.float().sum(dim=2).flatten(1)])

        # Qwen2.5-VL has a gated MLP and RMSNorm, and Qwen2-VL a plain MLP and LayerNorm.
        activation = config.get("hidden_act", "silu")
        is_gated = activation == "silu"
        intermediate_size = config["intermediate_size"]
        mlp = MLPSpec(intermediate_size) if is_gated else vit_mlp(intermediate_size, activation)
        layer = timm_layer(hidden_size, config["num_heads"], mlp, is_layer_norm=not is_gated)
        head_dim = hidden_size // config["num_heads"]
        rope = RopeSpec(head_dim, {"rope_theta": rope_parameters(config)["rope_theta"]})
        # Half of a head's angles follow the patch's row, and half its column.
        self._inv_freq = inverse_frequencies(rope.parameters, head_dim // 2)
        groups = [
            _FULL_ATTENTION if index in config["fullatt_block_indexes"] else _WINDOW_ATTENTION
            for index in range(config["depth"])
        ]
        self._has_window_attention = _WINDOW_ATTENTION in groups
        self._transformer = VariableLengthTransformer(
            loader.child("blocks"), replace(layer, rope=rope), hidden_size=hidden_size, groups=groups
        )

        merger = loader.child("merger")
        merged_size = hidden_size * merge_size**2
        self._merger_norm = merger.norm(replace(layer.mlp_norm, name="ln_q"), hidden_size)
        self._merger_mlp = (
            merger.linear({"mlp.0": merged_size}, merged_size, Activation.GELU),
            merger.linear({"mlp.2": family.language_model.hidden_size}, merged_size),
        )

    def seq_len(self, inputs: TowerInputs) -> int:
        height, width = inputs["pixel_values"].shape[-2:]
        return height * width // self._patch_size**2

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        kernels = self._kernels
        [item] = items
        [pixels] = item["pixel_values"]
        patches = patchify(pixels.to(kernels.device, kernels.dtype), self._patch_size)
        num_rows, num_columns, _ = patches.shape

        # The patches are reordered so that those of a window, and within it those of a token, are adjacent.
        patch_indices = torch.arange(num_rows * num_columns).view(1, num_rows, num_columns)
        patches_by_token = patchify(patch_indices, self._merge_size)
        windows = self._tokens_by_window(*patches_by_token.shape[:2])
        token_order = torch.cat(windows)
        patch_order = patches_by_token.flatten(0, 1)[token_order].flatten()

        patches = patches.flatten(0, 1)[patch_order]
        hidden_states = yield from apply_layers_in_chunks(kernels, patches, self._patch_embedding)
        del patches
        seq_lens_by_group = [[len(hidden_states)]]
        if self._has_window_attention:
            seq_lens_by_group.append([len(window) * self._merge_size**2 for window in windows])
        rope_table = self._rope_table(rows=patch_order // num_columns, columns=patch_order % num_columns)
        yield from self._transformer.forward(hidden_states, seq_lens_by_group, rope_table)

        merged = apply_layers(kernels, hidden_states, self._merger_norm).view(len(token_order), -1)
        embeddings = yield from apply_layers_in_chunks(kernels, merged, *self._merger_mlp)
        return [embeddings[token_order.argsort()]]

    def _tokens_by_window(self, num_rows: int, num_columns: int) -> list[Tensor]:
        """For each attention window of a grid of output tokens, returns its tokens' row-major indices."""
        token_indices = torch.arange(num_rows * num_columns).view(num_rows, num_columns)
        windows = []
        for rows in token_indices.split(self._window_size):
            windows += [window.flatten() for window in rows.split(self._window_size, dim=1)]
        return windows

    def _rope_table(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Returns the [num_patches, head_dim] cosines and sines of patches at these grid positions."""
        row_angles = torch.outer(rows.float(), self._inv_freq)
        column_angles = torch.outer(columns.float(), self._inv_freq)
        angles = torch.cat([row_angles, column_angles], dim=1)
        return torch.cat([angles.cos(), angles.sin()], dim=1).to(self._kernels.device, self._kernels.dtype)
