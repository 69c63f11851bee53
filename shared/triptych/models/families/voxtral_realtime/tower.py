"""Voxtral Realtime's tower: two causal convolutions, a sliding-window transformer and an MLP projector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triptych.models.families.voxtral_realtime import MAX_TOWER_TOKENS, audio_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader, get_activation
from triptych.models.llama import rope_parameters
from triptych.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec, RopeSpec
from triptych.models.towers.convolution import Conv1dGelu
from triptych.models.towers.interface import (
    InputSpec,
    StreamingTower,
    TowerInputs,
    TowerStreamState,
    count_seqs,
)
from triptych.models.towers.streaming import StreamingTransformer
from triptych.models.towers.transformer import apply_layers


class VoxtralTower(StreamingTower):
    """Encodes "input_features" of [num_steps, frames_per_step, num_mel_bins] into an embedding for each step.

    Two frames make one token of the transformer, and the projector concatenates the tokens of a step.
    """

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int, max_streams: int) -> None:
        model_config = loader.checkpoint.config
        config = audio_config(loader.checkpoint)
        hidden_size = config["hidden_size"]
        num_mel_bins = config["num_mel_bins"]
        self._kernels = loader.kernels
        self._tokens_per_step: int = model_config.get("downsample_factor", 4)
        self.input_specs = {"input_features": InputSpec.fixed(2 * self._tokens_per_step, num_mel_bins)}
        self.max_num_seqs = max(min(max_tokens, MAX_TOWER_TOKENS) // self._tokens_per_step, 1)

        tower = loader.child("audio_tower")
        self._conv1 = Conv1dGelu(tower.child("embedder.conv1"), num_mel_bins, hidden_size, stride=1)
        self._conv2 = Conv1dGelu(tower.child("embedder.conv2"), hidden_size, hidden_size, stride=2)
        self._transformer = StreamingTransformer(
            tower.child("layers"),
            _audio_layer(config),
            num_layers=config["num_hidden_layers"],
            hidden_size=hidden_size,
            final_norm=tower.rms_norm("norm", hidden_size, config["rms_norm_eps"]),
            max_tokens=self.max_num_seqs * self._tokens_per_step,
            max_streams=max_streams,
        )

        projector = loader.child("multi_modal_projector")
        text_size = family.language_model.hidden_size
        activation = get_activation(model_config.get("projector_hidden_act", "gelu"))
        self._projector = (
            projector.linear({"linear_1": text_size}, hidden_size * self._tokens_per_step, activation),
            projector.linear({"linear_2": text_size}, text_size),
        )

    def seq_len(self, inputs: TowerInputs) -> int:
        return self._tokens_per_step

    def encode(self, items: Sequence[TowerInputs], streams: Sequence[TowerStreamState]) -> list[Tensor]:
        num_steps = [count_seqs(item) for item in items]
        num_tokens = [count * self._tokens_per_step for count in num_steps]
        hidden_states = self._transformer.hidden_states(sum(num_tokens))
        conv_states = []
        for item, stream, out in zip(items, streams, hidden_states.split_with_sizes(num_tokens), strict=True):
            conv_states.append(self._convolve(item["input_features"], stream, out))
        self._transformer.forward(streams, num_tokens)
        embeddings = apply_layers(self._kernels, hidden_states.reshape(sum(num_steps), -1), *self._projector)

        # The streams advance last, so that a batch that fails can be retried.
        for stream, count, states in zip(streams, num_tokens, conv_states, strict=True):
            stream.num_computed_tokens += count
            stream.conv_states = states
        return list(embeddings.split_with_sizes(num_steps))

    def _convolve(self, features: Tensor, stream: TowerStreamState, out: Tensor) -> tuple[Tensor, Tensor]:
        """Convolves a stream's new steps into [num_tokens, hidden_size], and returns its next conv states."""
        frames = features.to(self._kernels.device, self._kernels.dtype).flatten(0, 1)
        hidden_size = out.shape[1]
        if stream.conv_states:
            conv1_state, conv2_state = stream.conv_states
        else:
            conv1_state = frames.new_zeros(2, frames.shape[1])
            conv2_state = frames.new_zeros(1, hidden_size)
        conv1_input = torch.cat([conv1_state, frames])
        conv2_input = torch.cat([conv2_state, frames.new_empty(len(frames), hidden_size)])
        self._conv1.forward(conv1_input, conv2_input[1:])
        self._conv2.forward(conv2_input, out)
        return conv1_input[-2:], conv2_input[-1:]


def _audio_layer(config: Mapping[str, Any]) -> LayerSpec:
    """Describes one layer of the audio transformer."""
    attention = AttentionSpec(
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_attention_heads"],
        head_dim=config["head_dim"],
        sliding_window=config["sliding_window"],
    )
    return LayerSpec(
        mixer_norm=NormSpec("self_attn_layer_norm", config["rms_norm_eps"]),
        mixer=attention,
        mlp_norm=NormSpec("final_layer_norm", config["rms_norm_eps"]),
        mlp=MLPSpec(config["intermediate_size"]),
        rope=RopeSpec(attention.head_dim, rope_parameters(config)),
    )
