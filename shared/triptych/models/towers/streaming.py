"""The transformer of a streaming tower, in which a token attends to a sliding window of its own stream."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.interface import AttentionMetadata, Norm
from triptych.kernels.transfer import CpuGpuBuffer
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.rotary import cos_sin_table, inverse_frequencies
from triptych.models.layers.transformer import Transformer, TransformerLayer
from triptych.models.specs import AttentionSpec, LayerSpec
from triptych.models.towers.interface import TowerStreamState

_MAX_CAPTURED_BATCH_SIZES = 64


class StreamingTransformer:
    """Causal layers and a final norm over the next tokens of several streams.

    Each stream's keys and values go round its own ring of cache blocks, so a stream may have any length.
    """

    def __init__(
        self,
        loader: WeightLoader,
        spec: LayerSpec,
        *,
        num_layers: int,
        hidden_size: int,
        final_norm: Norm,
        max_tokens: int,
        max_streams: int,
    ) -> None:
        """Loads the layers "0", "1"... under `loader`, for batches of up to `max_tokens`."""
        attention = spec.mixer
        assert isinstance(attention, AttentionSpec) and spec.rope
        kernels = loader.kernels
        self._kernels = kernels
        layers = [
            TransformerLayer(loader.child(str(index)), spec, hidden_size, CacheLocation(layer=index))
            for index in range(num_layers)
        ]
        self._transformer = Transformer(kernels, layers, max_tokens)
        self._final_norm = final_norm
        self._hidden_states = kernels.allocate_activations(max_tokens, hidden_size)

        # Positions have no bound, so the table is refilled for each batch, with a row for each of its tokens.
        self._inv_freq = inverse_frequencies(spec.rope.parameters, spec.rope.rotary_dim)
        self._rope_table = torch.empty(
            max_tokens, spec.rope.rotary_dim, dtype=kernels.dtype, device=kernels.device
        )

        self._sliding_window = int(attention.sliding_window)
        self._blocks_per_stream = cdiv(self._sliding_window + max_tokens, kernels.block_size) + 1
        kv_cache_spec = KVCacheSpec(len(layers), attention.num_kv_heads, attention.head_dim)
        self._kv_caches = kernels.allocate_kv_cache(kv_cache_spec, max_streams * self._blocks_per_stream)
        self._block_tables = CpuGpuBuffer(kernels.device, max_streams, self._blocks_per_stream)
        # slot_mapping, seq_indices and kv_lens are one buffer, so that one copy takes them to a GPU.
        self._token_metadata = CpuGpuBuffer(kernels.device, 3, max_tokens)
        self._captured_forward = functools.lru_cache(_MAX_CAPTURED_BATCH_SIZES)(self._capture_forward)

    def hidden_states(self, num_tokens: int) -> Tensor:
        """Returns the [num_tokens, hidden_size] buffer that `forward` updates in place."""
        return self._hidden_states[:num_tokens]

    def forward(self, streams: Sequence[TowerStreamState], num_new_tokens: Sequence[int]) -> None:
        """Runs the layers on `hidden_states`, which holds each stream's new tokens in turn."""
        num_tokens = 0
        for stream, count in zip(streams, num_new_tokens, strict=True):
            self._prepare_stream(stream, slice(num_tokens, num_tokens + count))
            num_tokens += count
        self._token_metadata.copy_to_gpu()
        self._block_tables.copy_to_gpu()
        self._captured_forward(num_tokens)()

    def _prepare_stream(self, stream: TowerStreamState, tokens: slice) -> None:
        """Fills in the block table of a stream, and the metadata of its slice of the batch's tokens."""
        block_size = self._kernels.block_size
        ring_size = self._blocks_per_stream
        first_block = stream.cache_index * ring_size
        positions = stream.num_computed_tokens + np.arange(tokens.stop - tokens.start)
        # The block table starts at the oldest block that is still inside the sliding window.
        num_evicted_blocks = max(stream.num_computed_tokens + 1 - self._sliding_window, 0) // block_size
        ring_order = (num_evicted_blocks + np.arange(ring_size)) % ring_size
        self._block_tables.np[stream.cache_index] = first_block + ring_order

        slot_mapping, seq_indices, kv_lens = self._token_metadata.np
        slot_mapping[tokens] = first_block * block_size + positions % (ring_size * block_size)
        seq_indices[tokens] = stream.cache_index
        kv_lens[tokens] = positions + 1 - num_evicted_blocks * block_size
        self._rope_table[tokens].copy_(cos_sin_table(self._inv_freq, torch.from_numpy(positions)))

    def _capture_forward(self, num_tokens: int) -> Callable[[], None]:
        """Returns a function that runs the layers and the final norm on a batch of `num_tokens`."""
        hidden_states = self.hidden_states(num_tokens)
        slot_mapping, seq_indices, kv_lens = self._token_metadata.gpu[:, :num_tokens]
        attn_metadata = AttentionMetadata(
            seq_indices=seq_indices,
            kv_lens=kv_lens,
            block_tables=self._block_tables.gpu,
            sliding_window=self._sliding_window,
        )
        batch = ForwardBatch(
            positions=torch.arange(num_tokens, device=hidden_states.device),
            rope_tables=[self._rope_table],
            kv_caches=self._kv_caches,
            slot_mappings=[slot_mapping],
            attn_metadata=[attn_metadata],
        )

        def forward() -> None:
            self._transformer.forward(hidden_states, batch)
            self._kernels.norm(hidden_states, self._final_norm, hidden_states)

        return self._kernels.capture(forward)
