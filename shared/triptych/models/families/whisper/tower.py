"""Whisper's encoder: two convolutions over a window's log-mel frames, then a transformer."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from triptych.models.families.whisper import layer_norm, whisper_layer
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.convolution import Conv1dGelu
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass, split_by_item
from triptych.models.towers.transformer import FixedLengthTransformer


class WhisperTower(Tower):
    """Encodes "input_features" of [num_windows, num_mel_bins, num_frames]. Two frames make one token."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = loader.checkpoint.config_section("", {})
        hidden_size = config["d_model"]
        num_mel_bins = config["num_mel_bins"]
        seq_len = config["max_source_positions"]
        loader = loader.child("model.encoder")
        self._kernels = loader.kernels
        self._transformer = FixedLengthTransformer(
            loader.child("layers"),
            whisper_layer(config, "encoder"),
            num_layers=config["encoder_layers"],
            hidden_size=hidden_size,
            final_norm=loader.norm(layer_norm("layer_norm"), hidden_size),
            seq_len=seq_len,
            max_tokens=max_tokens,
        )
        self._conv1 = Conv1dGelu(loader.child("conv1"), num_mel_bins, hidden_size, stride=1)
        self._conv2 = Conv1dGelu(loader.child("conv2"), hidden_size, hidden_size, stride=2)
        self._positions = loader.embedding("embed_positions", seq_len, hidden_size)
        self.input_specs = {"input_features": InputSpec.fixed(num_mel_bins, 2 * seq_len)}
        self.max_num_seqs = self._transformer.max_num_seqs

    def seq_len(self, inputs: TowerInputs) -> int:
        return self._transformer.seq_len

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        windows = [window for item in items for window in item["input_features"]]
        hidden_states = self._positions.to(self._kernels.dtype).repeat(len(windows), 1, 1)
        for window, window_states in zip(windows, hidden_states, strict=True):
            self._add_convolved(window, window_states)
        yield from self._transformer.forward(hidden_states.flatten(0, 1))
        return split_by_item(hidden_states, items)

    def _add_convolved(self, window: Tensor, out: Tensor) -> None:
        """Convolves a [num_mel_bins, num_frames] window, and adds the result to [seq_len, hidden_size]."""
        frames = window.to(self._kernels.device, self._kernels.dtype).T
        # The input of each convolution is padded with a frame of zeros at both ends.
        frames = functional.pad(frames, (0, 0, 1, 1)).contiguous()
        conv1_output = frames.new_zeros(len(frames), self._conv1.out_channels)
        self._conv1.forward(frames, conv1_output[1:-1])
        self._conv2.forward(conv1_output, out, add=True)
