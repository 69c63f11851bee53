"""A transformer for short sequences of any lengths, which are packed into one pass with no padding."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.interface import AttentionMetadata
from triptych.kernels.transfer import to_device
from triptych.models.layers.forward_batch import ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.transformer import TransformerLayer
from triptych.models.specs import LayerSpec
from triptych.models.towers.transformer import LayerFactory, allocate_kv_cache, load_layers

_MAX_TOKENS_WITHOUT_YIELD = 2048
"""A pass of up to this many tokens is soon over. Yielding would let each new text split a full batch."""


class PackedTransformer:
    """Layers with buffers for batches of up to `max_tokens` in `max_num_seqs` sequences."""

    def __init__(
        self,
        loader: WeightLoader,
        spec: LayerSpec,
        *,
        num_layers: int,
        hidden_size: int,
        max_tokens: int,
        max_num_seqs: int,
        is_causal: bool = False,
        load_layer: LayerFactory = TransformerLayer,
    ) -> None:
        """Loads the layers "0", "1"... under `loader`."""
        self._kernels = loader.kernels
        self._is_causal = is_causal
        self._layers = load_layers(loader, spec, hidden_size, [0] * num_layers, load_layer)
        self._workspace = Workspace(max_tokens, self._kernels.allocate_activations)
        num_blocks = cdiv(max_tokens, self._kernels.block_size) + max_num_seqs
        # An integer cache serves only attention to whole sequences.
        cache_dtype = "auto" if is_causal else loader.tower_cache_dtype
        self._kv_caches = allocate_kv_cache(self._kernels, spec, num_blocks, cache_dtype)

    def forward(self, hidden_states: Tensor, seq_lens: Sequence[int]) -> Iterator[None]:
        """Passes [sum(seq_lens), hidden_size] hidden states through the layers, in place."""
        batch = self._make_batch(seq_lens)
        layers = [
            functools.partial(each.forward, hidden_states, batch, self._workspace) for each in self._layers
        ]
        if len(hidden_states) > _MAX_TOKENS_WITHOUT_YIELD:
            for run_layer in layers:
                run_layer()
                yield
            return

        def run_layers() -> None:
            for run_layer in layers:
                run_layer()

        # A captured pass releases the GIL once, where each of its kernels would wait to take it back.
        self._kernels.capture(run_layers)()

    def _make_batch(self, lengths: Sequence[int]) -> ForwardBatch:
        """Gives each sequence the next whole blocks of the cache."""
        block_size = self._kernels.block_size
        seq_lens = np.array(lengths)
        num_blocks = -(-seq_lens // block_size)
        first_blocks = num_blocks.cumsum() - num_blocks
        # A table's unused entries repeat its last block.
        block_offsets = np.minimum(np.arange(num_blocks.max()), num_blocks[:, None] - 1)
        seq_indices = np.arange(len(lengths)).repeat(seq_lens)
        positions = positions_in_sequences(lengths)

        def upload(array: np.ndarray) -> Tensor:
            return to_device(torch.from_numpy(array), self._kernels.device)

        attn_metadata = AttentionMetadata(
            seq_indices=upload(seq_indices),
            kv_lens=upload(positions + 1 if self._is_causal else seq_lens[seq_indices]),
            block_tables=upload(first_blocks[:, None] + block_offsets),
            is_causal=self._is_causal,
            max_query_len=max(lengths),
        )
        batch = ForwardBatch(
            positions=upload(positions),
            rope_tables=[],
            kv_caches=self._kv_caches,
            slot_mappings=[upload(first_blocks[seq_indices] * block_size + positions)],
            attn_metadata=[attn_metadata],
        )
        return batch.prepared(self._kernels)


def positions_in_sequences(seq_lens: Sequence[int]) -> np.ndarray:
    """Returns each packed token's position in its own sequence."""
    return np.concatenate([np.arange(length) for length in seq_lens])
