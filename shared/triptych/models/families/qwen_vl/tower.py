"""A whole picture's patches, turned by their rows and columns. In Qwen2.5-VL most layers see a window."""

import torch
from torch import Tensor

from triptych.kernels.interface import Activation
from triptych.models.families.qwen_vl import vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.layers.rotary import inverse_frequencies
from triptych.models.llama import rope_parameters
from triptych.models.towers.free_stack import run_freely
from triptych.models.towers.legacy import Shape
from triptych.models.towers.picture_layers import apply, block_norm, load_block, patches_of


class QwenTower:
    max_tiles = 1

    def __init__(self, root: WeightLoader, family: Family, max_rows: int) -> None:
        config, visual = vision_config(root.checkpoint), root.child("visual")
        hidden, heads, patch, merge = (
            config[name] for name in ("hidden_size", "num_heads", "patch_size", "spatial_merge_size")
        )
        self._shape = Shape.split(hidden, config["intermediate_size"], heads)
        self._kernels, self._patch, self._merge = root.kernels, int(patch), int(merge)
        self._window, self._whole_layers = (
            config["window_size"] // patch // merge,
            config["fullatt_block_indexes"],
        )
        self.tile_shape: tuple[int, ...] = (3, self._patch * self._merge, self._patch * self._merge)
        tokens_across = max(
            round(family.modalities["image"].tower.max_sequence_length ** 0.5) // self._merge, 2
        )
        self.largest_shape: tuple[int, ...] = (3, *[tokens_across * self.tile_shape[1]] * 2)
        self._frequencies = inverse_frequencies(
            {"rope_theta": rope_parameters(config)["rope_theta"]}, hidden // heads // 2
        )

        frames = visual.tensor(
            "patch_embed.proj.weight", hidden, 3, config["temporal_patch_size"], patch, patch
        )
        # A picture is a film of equal frames.
        self._embedding = visual.unquantized.pack([frames.float().sum(dim=2).flatten(1)])
        name = config.get("hidden_act", "silu")
        activation = Activation.SWIGLU if name == "silu" else get_activation(name)
        self._layers = [
            load_block(visual.child(f"blocks.{index}"), self._shape, activation)
            for index in range(config["depth"])
        ]
        merger, merged = visual.child("merger"), hidden * merge**2
        self._final_norm = block_norm(merger, activation)("ln_q", hidden)
        self._merger = (
            merger.linear({"mlp.0": merged}, merged, Activation.GELU),
            merger.linear({"mlp.2": family.language_model.hidden_size}, merged),
        )

    def encode(self, tiles: Tensor) -> Tensor:
        kernels, patches = (
            self._kernels,
            patches_of(tiles[0].to(self._kernels.device, self._kernels.dtype), self._patch),
        )
        height, width = patches.shape[:2]
        # For each token, the numbers of its patches; and then the tokens window by window.
        squares = patches_of(torch.arange(height * width).view(1, height, width), self._merge)
        tokens = torch.arange(squares[..., 0].numel()).view(squares.shape[:2])
        windows = [
            window.flatten()
            for band in tokens.split(self._window)
            for window in band.split(self._window, dim=1)
        ]
        order = torch.cat(windows)
        places = squares.flatten(0, 1)[order].flatten()

        angles = torch.cat(
            [torch.outer(each.float(), self._frequencies) for each in (places // width, places % width)],
            dim=1,
        )
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device, kernels.dtype)
        hidden = apply(kernels, patches.flatten(0, 1)[places], self._embedding)
        lengths = tuple(len(window) * self._merge**2 for window in windows)
        runs = [
            (len(hidden),) if index in self._whole_layers else lengths for index in range(len(self._layers))
        ]
        run_freely(kernels, self._shape, self._layers, hidden, runs, rotary)
        merged = apply(kernels, hidden, self._final_norm).view(len(order), -1)
        return apply(kernels, merged, *self._merger)[order.argsort()][None]
