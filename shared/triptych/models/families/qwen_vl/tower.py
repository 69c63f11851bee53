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
from triptych.models.specs import MLPSpec
from triptych.models.towers.interface import TowerInputs, TowerPass
from triptych.models.towers.native_resolution import NativeResolutionTower
from triptych.models.towers.transformer import VariableLengthTransformer, apply_layers, apply_layers_in_chunks
from triptych.models.towers.vit import timm_layer, vit_mlp

# The attention groups of the layers.
_FULL_ATTENTION = 0
_WINDOW_ATTENTION = 1


class QwenTower(NativeResolutionTower):
    """The tower of Qwen2-VL and Qwen2.5-VL."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        loader = loader.child("visual")
        super().__init__(loader, family, config, has_patch_bias=False)
        hidden_size = config["hidden_size"]
        # The side of an attention window in output tokens.
        self._window_size = int(config["window_size"]) // (self._patch_size * self._merge_size)

        # Qwen2.5-VL has a gated MLP and RMSNorm, and Qwen2-VL a plain MLP and LayerNorm.
        activation = config.get("hidden_act", "silu")
        is_gated = activation == "silu"
        intermediate_size = config["intermediate_size"]
        mlp = MLPSpec(intermediate_size) if is_gated else vit_mlp(intermediate_size, activation)
        layer = timm_layer(hidden_size, config["num_heads"], mlp, is_layer_norm=not is_gated)
        groups = [
            _FULL_ATTENTION if index in config["fullatt_block_indexes"] else _WINDOW_ATTENTION
            for index in range(config["depth"])
        ]
        self._has_window_attention = _WINDOW_ATTENTION in groups
        self._transformer = VariableLengthTransformer(
            loader.child("blocks"), self._with_rope(layer), hidden_size=hidden_size, groups=groups
        )

        merger = loader.child("merger")
        merged_size = hidden_size * config["spatial_merge_size"] ** 2
        self._merger_norm = merger.norm(replace(layer.mlp_norm, name="ln_q"), hidden_size)
        self._merger_mlp = (
            merger.linear({"mlp.0": merged_size}, merged_size, Activation.GELU),
            merger.linear({"mlp.2": family.language_model.hidden_size}, merged_size),
        )

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        kernels = self._kernels
        [item] = items
        grid = self._patch_grid(item)
        patches_per_token = self._merge_size**2

        # The tokens are reordered so that those of a window are adjacent.
        windows = self._tokens_by_window(
            grid.num_rows // self._merge_size, grid.num_columns // self._merge_size
        )
        token_order = torch.cat(windows)
        grid = replace(grid, order=grid.order.view(-1, patches_per_token)[token_order].flatten())

        hidden_states = yield from self._embed_patches(item, grid)
        seq_lens_by_group = [[len(hidden_states)]]
        if self._has_window_attention:
            seq_lens_by_group.append([len(window) * patches_per_token for window in windows])
        yield from self._transformer.forward(hidden_states, seq_lens_by_group, self._rope_table(grid))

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
