"""Whisper's encoder."""

from torch import Tensor
from torch.nn import functional

from triptych.models.families.whisper.layers import load_half
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.convolution import load_convolution, neighbourhoods
from triptych.models.towers.tile_stack import TileStack


class WhisperTower:
    def __init__(self, root: WeightLoader, family: Family, max_rows: int) -> None:
        config, kernels = root.checkpoint.config_section("", {}), root.kernels
        encoder = root.child("model.encoder")
        mel_bins, rows = config["num_mel_bins"], config["max_source_positions"]
        shape, layers, final_norm = load_half(root, "encoder")
        self._kernels = kernels
        self._first = load_convolution(encoder.child("conv1"), mel_bins, shape.hidden)
        self._second = load_convolution(encoder.child("conv2"), shape.hidden, shape.hidden)
        self._positions = encoder.embedding("embed_positions", rows, shape.hidden)
        self._stack = TileStack(kernels, shape, layers, final_norm, rows, max_rows)
        self.tile_shape: tuple[int, ...] = (mel_bins, 2 * rows)
        self.largest_shape = self.tile_shape
        self.max_tiles = self._stack.max_tiles

    def encode(self, tiles: Tensor) -> Tensor:
        count = len(tiles)
        hidden = self._stack.start_from(self._positions, count)
        for features, rows in zip(
            tiles.to(self._kernels.device, self._kernels.dtype), hidden.chunk(count), strict=True
        ):
            frames = functional.pad(features.T, (0, 0, 1, 1)).contiguous()
            middle = frames.new_zeros(len(frames), self._first.out_features)
            self._kernels.linear(neighbourhoods(frames, stride=1), self._first, middle[1:-1])
            self._kernels.linear(neighbourhoods(middle, stride=2), self._second, rows, add=True)
        self._stack.run(count)
        return hidden.view(count, -1, hidden.shape[1]).clone()
