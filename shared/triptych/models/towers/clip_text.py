"""The text transformer that CLIP and SigLIP share, under transformers' tensor names and config fields."""

from collections.abc import Generator, Mapping
from typing import Any

import torch
from torch import Tensor

from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.packed import PackedTransformer, positions_in_sequences
from triptych.models.towers.siglip import siglip_layer
from triptych.models.towers.text import TextTower
from triptych.models.towers.transformer import apply_layers


class ClipTextModel:
    """Token and position embeddings, pre-norm layers and the final norm, for the batches of `tower`."""

    def __init__(
        self, loader: WeightLoader, config: Mapping[str, Any], tower: TextTower, *, is_causal: bool
    ) -> None:
        hidden_size = config["hidden_size"]
        self._kernels = loader.kernels
        self._tokens = loader.embedding("embeddings.token_embedding", config["vocab_size"], hidden_size)
        self._positions = loader.embedding(
            "embeddings.position_embedding", config["max_position_embeddings"], hidden_size
        )
        self._transformer = PackedTransformer(
            loader.child("encoder.layers"),
            siglip_layer(config),
            num_layers=config["num_hidden_layers"],
            hidden_size=hidden_size,
            max_tokens=tower.max_num_tokens,
            max_num_seqs=tower.max_num_seqs,
            is_causal=is_causal,
        )
        self._final_norm = loader.layer_norm("final_layer_norm", hidden_size, config["layer_norm_eps"])

    def forward(
        self, input_ids: Tensor, seq_lens: list[int], pooled_positions: list[int]
    ) -> Generator[None, None, Tensor]:
        """Returns the [num_texts, hidden_size] final hidden states at one position of each packed text."""
        device = self._kernels.device
        positions = torch.from_numpy(positions_in_sequences(seq_lens))
        hidden_states = self._tokens.index_select(0, input_ids.to(device)).to(self._kernels.dtype)
        hidden_states += self._positions.index_select(0, positions.to(device))
        yield from self._transformer.forward(hidden_states, seq_lens)
        texts = zip(hidden_states.split_with_sizes(seq_lens), pooled_positions, strict=True)
        pooled = torch.stack([states[position] for states, position in texts])
        return apply_layers(self._kernels, pooled, self._final_norm)
