"""Gemma 4's audio tower: two strided convolutions over a spectrogram, conformer layers and a projection."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.core.errors import invalid
from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.interface import Norm
from triptych.models.families.gemma4.audio_config import FRAMES_PER_TOKEN, MAX_TOKENS, conformer_config
from triptych.models.families.gemma4.conformer import ConformerLayer
from triptych.models.families.gemma4.embedder import MultimodalEmbedder
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.convolution import StridedConv2d
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass
from triptych.models.towers.transformer import apply_layers

_TOKENS_PER_CHUNK = 50
"""The tokens that are convolved at a time, since a whole clip's patches would take 110 MB."""


class Gemma4AudioTower(Tower):
    """Encodes "input_features" of [1, num_frames, num_mel_bins], which is one clip without padding."""

    max_num_seqs = 1

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = conformer_config(loader.checkpoint)
        hidden_size = config["hidden_size"]
        eps = config["rms_norm_eps"]
        first_channels, second_channels = config["subsampling_conv_channels"]
        # The config has no field for the mel bins. transformers takes them to be the first channels.
        self._num_mel_bins = first_channels
        self._kernels = loader.kernels

        tower = loader.child("audio_tower")
        subsampling = tower.child("subsample_conv_projection").unquantized
        chunk_shape = ((_TOKENS_PER_CHUNK + 1) * FRAMES_PER_TOKEN, self._num_mel_bins, 1)
        first = _ConvNormRelu(subsampling.child("layer0"), chunk_shape, first_channels, eps)
        second = _ConvNormRelu(subsampling.child("layer1"), first.output_shape, second_channels, eps)
        self._convolutions = (first, second)
        num_features = self._num_mel_bins // FRAMES_PER_TOKEN * second_channels
        self._input_proj = subsampling.linear({"input_proj_linear": hidden_size}, num_features)
        self._layers = [
            ConformerLayer(tower.child(f"layers.{index}"), config)
            for index in range(config["num_hidden_layers"])
        ]
        output_size = config["output_proj_dims"]
        self._output_proj = tower.linear({"output_proj": output_size}, hidden_size)
        self._embedder = MultimodalEmbedder(
            loader.child("embed_audio"), output_size, family.language_model.hidden_size, eps
        )
        max_shape = (MAX_TOKENS * FRAMES_PER_TOKEN, self._num_mel_bins)
        self.input_specs = {"input_features": InputSpec((1, self._num_mel_bins), max_shape, size_multiple=1)}

    def seq_len(self, inputs: TowerInputs) -> int:
        return cdiv(inputs["input_features"].shape[1], FRAMES_PER_TOKEN)

    def check_inputs(self, inputs: TowerInputs) -> None:
        super().check_inputs(inputs)
        if inputs["input_features"].shape[2] != self._num_mel_bins or self.seq_len(inputs) > MAX_TOKENS:
            max_frames, num_mel_bins = self.input_specs["input_features"].max_shape
            raise invalid("input", f"the tower takes up to {max_frames} frames of {num_mel_bins} mel bins")

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        kernels = self._kernels
        [item] = items
        [frames] = item["input_features"].to(kernels.device, kernels.dtype)
        features = []
        for first_token in range(0, self.seq_len(item), _TOKENS_PER_CHUNK):
            features.append(self._convolve(frames, first_token))
            yield
        hidden_states = apply_layers(kernels, torch.cat(features), self._input_proj)
        for layer in self._layers:
            yield from layer.forward(hidden_states)
        return [self._embedder(apply_layers(kernels, hidden_states, self._output_proj))]

    def _convolve(self, frames: Tensor, first_token: int) -> Tensor:
        """Returns the features of one chunk of a clip's tokens, [num_tokens, num_features]."""
        # A token also sees frames of the one before it, so that one is computed too, and dropped.
        num_dropped = min(first_token, 1)
        start = (first_token - num_dropped) * FRAMES_PER_TOKEN
        end = (first_token + _TOKENS_PER_CHUNK) * FRAMES_PER_TOKEN
        x = frames[start:end, :, None]
        for convolution in self._convolutions:
            x = convolution.forward(x)
        return x[num_dropped:].clone().flatten(1)


class _ConvNormRelu:
    """A strided convolution, a LayerNorm over its channels and ReLU. Nothing in it has a bias."""

    def __init__(
        self, loader: WeightLoader, input_shape: tuple[int, int, int], out_channels: int, eps: float
    ) -> None:
        self._kernels = loader.kernels
        weight = loader.tensor("conv.weight", out_channels, input_shape[2], *StridedConv2d.KERNEL_SHAPE)
        self._convolution = StridedConv2d(loader, input_shape, weight)
        self.output_shape = self._convolution.output_shape
        norm_weight = loader.parameter("norm.weight", out_channels)
        self._norm = Norm(norm_weight, torch.zeros_like(norm_weight), eps)

    def forward(self, x: Tensor) -> Tensor:
        output = self._convolution.forward(x)
        rows = output.view(-1, output.shape[2])
        self._kernels.norm(rows, self._norm, rows)
        self._kernels.clamp(rows, 0, math.inf, rows)
        return output
