"""SigLIP over each tile, squares of patches joined and projected, and the tiles stitched into lines."""

import torch
from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import Activation
from triptych.models.families.deepseek_vl2 import vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.legacy import Shape
from triptych.models.towers.picture_layers import (
    apply,
    block_norm,
    load_block,
    load_patch_embedding,
    patches_of,
)
from triptych.models.towers.tile_stack import TileStack

MERGE = 2


class DeepseekTower:
    """Its input is one sheet: a band that begins with the whole view, and below it the tiles."""

    max_tiles = 1

    def __init__(self, root: WeightLoader, family: Family, max_rows: int) -> None:
        config, vision, width = (
            vision_config(root.checkpoint),
            root.child("vision"),
            family.language_model.hidden_size,
        )
        hidden, heads, patch = config["width"], config["heads"], config["patch_size"]
        self._kernels, self._edge, self._patch = root.kernels, int(config["image_size"]), int(patch)
        self.tile_shape: tuple[int, ...] = (3, 2 * self._edge, self._edge)
        self.largest_shape: tuple[int, ...] = (3, 4 * self._edge, 3 * self._edge)
        self._embedding = load_patch_embedding(vision.child("patch_embed.proj"), hidden, patch)
        self._positions = vision.parameter("pos_embed", 1, (config["image_size"] // patch) ** 2, hidden)[0]
        shape, activation = (
            Shape.split(hidden, int(hidden * config["mlp_ratio"]), heads),
            Activation.GELU_TANH,
        )
        layers = [
            load_block(vision.child(f"blocks.{index}"), shape, activation)
            for index in range(config["layers"])
        ]
        final_norm = block_norm(vision, activation)("norm", hidden)
        self._stack = TileStack(root.kernels, shape, layers, final_norm, len(self._positions), max_rows)
        self._projector = (
            root.linear({"projector.layers.0": width}, hidden * MERGE**2, Activation.GELU),
            root.linear({"projector.layers.2": width}, width),
        )
        self._newline, self._separator = (
            root.parameter("image_newline", width),
            root.parameter("view_seperator", width),
        )

    def encode(self, tiles: Tensor) -> Tensor:
        edge = self._edge
        sheet = (
            tiles[0]
            .to(self._kernels.device, self._kernels.dtype)
            .unfold(1, edge, edge)
            .unfold(2, edge, edge)
            .movedim(0, 2)
        )
        views = torch.cat([sheet[0, :1], sheet[1:].flatten(0, 1)])
        grids = torch.cat([self._encode_views(batch) for batch in views.split(self._stack.max_tiles)])
        stitched = grids[1:].unflatten(0, sheet[1:].shape[:2]).transpose(1, 2).flatten(0, 1).flatten(1, 2)
        return torch.cat([self._lines(grids[0]), self._separator[None], self._lines(stitched)])[None]

    def _encode_views(self, views: Tensor) -> Tensor:
        """[views, rows, columns, width]"""
        patches, hidden = patches_of(views, self._patch), self._stack.start_from(self._positions, len(views))
        self._kernels.linear(patches.flatten(0, 2), self._embedding, hidden, add=True)
        self._stack.run(len(views))
        padding = -patches.shape[1] % MERGE
        squares = patches_of(
            functional.pad(hidden.unflatten(0, patches.shape[:3]).movedim(3, 1), (0, padding, 0, padding)),
            MERGE,
        )
        return apply(self._kernels, squares.flatten(0, 2), *self._projector).view(*squares.shape[:3], -1)

    def _lines(self, grid: Tensor) -> Tensor:
        return torch.cat([grid, self._newline.expand(len(grid), 1, -1)], dim=1).flatten(0, 1)
