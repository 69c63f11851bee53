"""Qwen3-ASR's audio tower: convolutions over each second of a spectrogram, a transformer and a projector."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from triptych.core.errors import invalid
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.interface import Activation
from triptych.models.families.qwen3_asr import DOWNSAMPLING, AudioWindows, audio_config
from triptych.models.families.whisper import layer_norm, whisper_layer
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.towers.convolution import StridedConv2d
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass
from triptych.models.towers.sinusoids import sinusoids
from triptych.models.towers.transformer import VariableLengthTransformer, apply_layers_in_chunks


class Qwen3AsrTower(Tower):
    """Encodes "input_features" of [num_windows, window_frames, num_mel_bins], each window by itself.

    "num_padding_frames" is [num_windows, 1], and counts the frames of zeros at the end of each window.
    """

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = audio_config(loader.checkpoint)
        hidden_size = config["d_model"]
        num_channels = config["downsample_hidden_size"]
        num_mel_bins = config["num_mel_bins"]
        self._kernels = loader.kernels
        self._windows = AudioWindows(config)

        tower = loader.child("audio_tower")
        self._convolutions = []
        shape = (self._windows.chunk_frames, num_mel_bins, 1)
        for name in ("conv2d1", "conv2d2", "conv2d3"):
            self._convolutions.append(_load_convolution(tower.child(name), shape, num_channels))
            shape = self._convolutions[-1].output_shape
        num_features = num_channels * cdiv(num_mel_bins, DOWNSAMPLING)
        self._conv_out = tower.unquantized.linear({"conv_out": hidden_size}, num_features)
        positions = sinusoids(self._windows.num_tokens(self._windows.chunk_frames), int(hidden_size))
        # Positions start again in each chunk.
        positions = positions.repeat(self._windows.window_frames // self._windows.chunk_frames, 1)
        self._positions = positions.to(self._kernels.device, self._kernels.dtype)
        self._transformer = VariableLengthTransformer(
            tower.child("layers"),
            whisper_layer(config, "encoder"),
            hidden_size=hidden_size,
            groups=[0] * config["encoder_layers"],
        )
        projector = loader.child("multi_modal_projector")
        activation = get_activation(config["activation_function"])
        self._output_layers = (
            tower.norm(layer_norm("ln_post"), hidden_size),
            projector.linear({"linear_1": hidden_size}, hidden_size, activation),
            projector.linear({"linear_2": config["output_dim"]}, hidden_size),
        )

        self.input_specs = {
            "input_features": InputSpec.fixed(self._windows.window_frames, int(num_mel_bins)),
            "num_padding_frames": InputSpec.fixed(1),
        }
        self.max_num_seqs = max(max_tokens // len(self._positions), 1)

    def seq_len(self, inputs: TowerInputs) -> int:
        return len(self._positions)

    def check_inputs(self, inputs: TowerInputs) -> None:
        super().check_inputs(inputs)
        padding = inputs["num_padding_frames"]
        if not ((padding >= 0) & (padding < self._windows.window_frames)).all():
            raise invalid("input", "num_padding_frames must leave each window some of its frames")

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        lengths_by_item = [self._window_lengths(item) for item in items]
        seq_lens = [length for lengths in lengths_by_item for length in lengths]
        hidden_states = torch.cat([self._positions[:length] for length in seq_lens])
        windows = (window for item in items for window in item["input_features"])
        for window, window_states in zip(windows, hidden_states.split_with_sizes(seq_lens), strict=True):
            yield from self._add_convolved(window, window_states)
        yield from self._transformer.forward(hidden_states, [seq_lens])
        embeddings = yield from apply_layers_in_chunks(self._kernels, hidden_states, *self._output_layers)
        return list(embeddings.split_with_sizes([sum(lengths) for lengths in lengths_by_item]))

    def _window_lengths(self, item: TowerInputs) -> list[int]:
        """Returns the number of tokens in each of an item's windows."""
        padding = item["num_padding_frames"].flatten().int().tolist()
        return [self._windows.num_tokens(self._windows.window_frames - count) for count in padding]

    def _add_convolved(self, window: Tensor, out: Tensor) -> Iterator[None]:
        """Convolves the chunks of a window that hold audio, and adds them to [num_tokens, hidden_size]."""
        chunk_frames = self._windows.chunk_frames
        window = window.to(self._kernels.device, self._kernels.dtype)
        num_tokens, num_bins, num_channels = self._convolutions[-1].output_shape
        num_chunks = cdiv(len(out), num_tokens)
        features = out.new_empty(num_chunks, num_tokens, num_channels, num_bins)
        for chunk, chunk_features in zip(window.unflatten(0, (-1, chunk_frames)), features, strict=False):
            x = chunk.unsqueeze(-1)
            for convolution in self._convolutions:
                x = convolution.forward(x)
            chunk_features.copy_(x.transpose(1, 2))
            yield
        self._kernels.linear(
            features.view(num_chunks * num_tokens, -1)[: len(out)], self._conv_out, out, add=True
        )


def _load_convolution(
    loader: WeightLoader, input_shape: tuple[int, int, int], out_channels: int
) -> StridedConv2d:
    weight = loader.tensor("weight", out_channels, input_shape[2], *StridedConv2d.KERNEL_SHAPE)
    bias = loader.tensor("bias", out_channels)
    # It is stored with frequency before time.
    return StridedConv2d(loader, input_shape, weight.transpose(2, 3), bias, Activation.GELU)
