"""Two causal convolutions, a windowed stack and a projector. A tile is the mel frames of one step."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.models.families.voxtral_realtime import MAX_TOWER_TOKENS, audio_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.towers.convolution import load_convolution, neighbourhoods
from triptych.models.towers.interface import TowerStreamState
from triptych.models.towers.legacy import Attention, Layer, Shape, load_mlp
from triptych.models.towers.stream_stack import StreamStack


class VoxtralTower:
    def __init__(self, root: WeightLoader, family: Family, max_rows: int, streams: int) -> None:
        checkpoint, kernels, config = root.checkpoint, root.kernels, audio_config(root.checkpoint)
        tower, projector = root.child("audio_tower"), root.child("multi_modal_projector")
        hidden, heads, epsilon = config["hidden_size"], config["num_attention_heads"], config["rms_norm_eps"]
        shape = Shape(hidden, config["intermediate_size"], heads, heads, config["head_dim"])
        self._kernels, self._step_rows = kernels, checkpoint.config.get("downsample_factor", 4)
        self.tile_shape: tuple[int, ...] = (2 * self._step_rows, config["num_mel_bins"])
        self.largest_shape = self.tile_shape
        self.max_tiles: int = max(min(max_rows, MAX_TOWER_TOKENS) // self._step_rows, 1)

        self._first = load_convolution(tower.child("embedder.conv1"), config["num_mel_bins"], hidden)
        self._second = load_convolution(tower.child("embedder.conv2"), hidden, hidden)
        layers = [
            _layer(tower.child(f"layers.{index}"), shape, epsilon)
            for index in range(config["num_hidden_layers"])
        ]
        final_norm, rows = tower.rms_norm("norm", hidden, epsilon), self.max_tiles * self._step_rows
        self._stack = StreamStack(kernels, shape, layers, final_norm, config, rows, streams)
        width = family.language_model.hidden_size
        activation = get_activation(checkpoint.config.get("projector_hidden_act", "gelu"))
        self._widen = projector.linear({"linear_1": width}, hidden * self._step_rows, activation)
        self._project = projector.linear({"linear_2": width}, width)

    def encode(self, tiles: Tensor, streams: Sequence[TowerStreamState]) -> Tensor:
        tiles, hidden = (
            tiles.to(self._kernels.device, self._kernels.dtype),
            self._stack.hidden[: len(tiles) * self._step_rows],
        )
        counts = {stream: len(list(run)) for stream, run in itertools.groupby(streams)}
        owned_tiles = tiles.split_with_sizes(list(counts.values()))
        owned_rows = hidden.split_with_sizes([count * self._step_rows for count in counts.values()])
        tails = list(map(self._convolve, counts, owned_tiles, owned_rows))
        self._stack.run(
            [
                (stream.slot, range(stream.rows, stream.rows + len(rows)))
                for stream, rows in zip(counts, owned_rows, strict=True)
            ]
        )
        middle, embeddings = tiles.new_empty(2, len(tiles), self._project.out_features).unbind()
        self._kernels.linear(hidden.reshape(len(tiles), -1), self._widen, middle)
        self._kernels.linear(middle, self._project, embeddings)
        for stream, rows, tail in zip(counts, owned_rows, tails, strict=True):
            stream.rows, stream.tails = stream.rows + len(rows), tail
        return embeddings[:, None]

    def _convolve(self, stream: TowerStreamState, tiles: Tensor, out: Tensor) -> tuple[Tensor, ...]:
        """Returns the frames that the stream's next convolutions will reach back to."""
        tails = stream.tails or (tiles.new_zeros(2, tiles.shape[2]), tiles.new_zeros(1, out.shape[1]))
        frames = torch.cat([tails[0], tiles.flatten(0, 1)])
        middle = torch.cat([tails[1], tiles.new_empty(len(frames) - 2, out.shape[1])])
        self._kernels.linear(neighbourhoods(frames, stride=1), self._first, middle[1:])
        self._kernels.linear(neighbourhoods(middle, stride=2), self._second, out)
        return frames[-2:], middle[-1:]


def _layer(layer: WeightLoader, shape: Shape, epsilon: float) -> Layer:
    attention, hidden, width = layer.child("self_attn"), shape.hidden, shape.heads * shape.head_size
    return Layer(
        layer.rms_norm("self_attn_layer_norm", hidden, epsilon),
        Attention(attention.linear({"q_proj": width, "k_proj": width, "v_proj": width}, hidden), width),
        attention.linear({"o_proj": hidden}, width),
        layer.rms_norm("final_layer_norm", hidden, epsilon),
        *load_mlp(layer.child("mlp"), hidden, shape.intermediate),
    )
