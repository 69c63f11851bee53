"""Qwen3-VL's tower: a ViT with learned and rotary positions, and a patch merger for each feature set.

An embedding holds the last layer's features, then the "deepstack" features of some earlier layers.
"""

import math
from collections.abc import Generator, Sequence

from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import Activation
from triptych.models.families.qwen3_vl.vision import deepstack_layers, vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import MLPSpec
from triptych.models.towers.interface import TowerInputs, TowerPass
from triptych.models.towers.native_resolution import NativeResolutionTower, PatchGrid
from triptych.models.towers.transformer import VariableLengthTransformer, apply_layers_in_chunks
from triptych.models.towers.vit import TIMM_NORM_EPS, timm_layer


class PatchMerger:
    """A LayerNorm and an MLP that make one token's features of its patches' hidden states."""

    def __init__(self, loader: WeightLoader, *, norm_size: int, merged_size: int, out_size: int) -> None:
        """`merged_size` is the width of a token's patches together. The norm spans them all, or each one."""
        self._kernels = loader.kernels
        self._merged_size = int(merged_size)
        self._layers = (
            loader.layer_norm("norm", norm_size, TIMM_NORM_EPS),
            loader.linear({"linear_fc1": merged_size}, merged_size, Activation.GELU),
            loader.linear({"linear_fc2": out_size}, merged_size),
        )

    def forward(self, hidden_states: Tensor) -> Generator[None, None, Tensor]:
        """Returns [num_tokens, out_size] features from [num_patches, hidden_size] hidden states."""
        merged = hidden_states.view(-1, self._merged_size)
        return apply_layers_in_chunks(self._kernels, merged, *self._layers)


class Qwen3Tower(NativeResolutionTower):
    """The tower of Qwen3-VL and Qwen3.5."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        loader = loader.child("visual")
        super().__init__(loader, family, config, has_patch_bias=True)
        hidden_size = config["hidden_size"]
        num_positions = config["num_position_embeddings"]
        self._positions_per_side = math.isqrt(num_positions)
        if self._positions_per_side**2 != num_positions:
            raise ValueError(f"vision_config.num_position_embeddings must be a square, not {num_positions}")
        self._position_embeddings = loader.embedding("pos_embed", num_positions, hidden_size)

        mlp = MLPSpec(
            config["intermediate_size"],
            config["hidden_act"],
            gate_name=None,
            up_name="mlp.linear_fc1",
            down_name="mlp.linear_fc2",
        )
        layer = self._with_rope(timm_layer(hidden_size, config["num_heads"], mlp))
        self._transformer = VariableLengthTransformer(
            loader.child("blocks"), layer, hidden_size=hidden_size, groups=[0] * config["depth"]
        )

        merged_size = hidden_size * config["spatial_merge_size"] ** 2
        sizes = {"merged_size": merged_size, "out_size": family.language_model.hidden_size}
        self._merger = PatchMerger(loader.child("merger"), norm_size=hidden_size, **sizes)
        self._deepstack_mergers = {
            layer_index: PatchMerger(
                loader.child(f"deepstack_merger_list.{index}"), norm_size=merged_size, **sizes
            )
            for index, layer_index in enumerate(deepstack_layers(loader.checkpoint))
        }
        self._out_size = int(family.language_model.hidden_size)

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        [item] = items
        grid = self._patch_grid(item)
        hidden_states = yield from self._embed_patches(item, grid)
        hidden_states += self._interpolate_positions(grid)
        seq_lens = [[len(hidden_states)]]
        rope_table = self._rope_table(grid)

        num_tokens = len(hidden_states) // self._merge_size**2
        features = hidden_states.new_empty(num_tokens, 1 + len(self._deepstack_mergers), self._out_size)
        start = 0
        for index, (layer_index, merger) in enumerate(self._deepstack_mergers.items(), start=1):
            layers = slice(start, layer_index + 1)
            yield from self._transformer.forward(hidden_states, seq_lens, rope_table, layers=layers)
            features[:, index] = yield from merger.forward(hidden_states)
            start = layers.stop
        yield from self._transformer.forward(hidden_states, seq_lens, rope_table, layers=slice(start, None))
        features[:, 0] = yield from self._merger.forward(hidden_states)
        return [features.flatten(1)]

    def _interpolate_positions(self, grid: PatchGrid) -> Tensor:
        """Stretches the square of learned positions over a grid, and returns [num_patches, hidden_size]."""
        side = self._positions_per_side
        square = self._position_embeddings.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        size = (grid.num_rows, grid.num_columns)
        stretched = functional.interpolate(square, size, mode="bilinear", align_corners=True)
        return stretched.permute(0, 2, 3, 1).flatten(0, 2).to(self._kernels.dtype)[grid.order]
