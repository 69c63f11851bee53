"""The transformers of towers in which every token attends to its whole sequence, or to a part of it.

Each `forward` is a generator that updates the caller's hidden states in place and yields after every layer,
or more often. Nothing in a workspace carries over a yield, so passes can share one.
"""

import functools
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.interface import AttentionMetadata, Kernels, LayerKVCache, Linear, Norm
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.transformer import TransformerLayer
from triptych.models.specs import AttentionSpec, LayerSpec
from triptych.models.towers.warm_up import WARM_UP_TOKENS, is_warming_up

CPU_CHUNK_TOKENS = 384
"""The tokens that a CPU computes between two yields. One layer of a large image can take minutes."""


class TowerLayer(Protocol):
    """The methods of `TransformerLayer` that a variable-length tower calls."""

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> None: ...

    def project_qkv(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> Tensor: ...

    def forward_from_queries(
        self, hidden_states: Tensor, queries: Tensor, batch: ForwardBatch, workspace: Workspace
    ) -> None: ...


LayerFactory = Callable[[WeightLoader, LayerSpec, int, CacheLocation], TowerLayer]
"""Loads a layer from its loader, its spec, the hidden size and its place in the cache."""


class FixedLengthTransformer:
    """Layers and a final norm for batches of sequences of one length, replayed as captured kernel calls.

    Captured calls are bound to one buffer of hidden states. So a pass copies its hidden states into that
    buffer, and they are copied back out only if another pass needs the buffer before this one has ended.
    """

    def __init__(
        self,
        loader: WeightLoader,
        spec: LayerSpec,
        *,
        num_layers: int,
        hidden_size: int,
        final_norm: Norm,
        seq_len: int,
        max_tokens: int,
    ) -> None:
        """Loads the layers "0", "1"... under `loader`. A batch holds `max_tokens`, or else one sequence."""
        kernels = loader.kernels
        self._kernels = kernels
        self._layers = load_layers(loader, spec, hidden_size, groups=[0] * num_layers)
        self._final_norm = final_norm
        self.seq_len = int(seq_len)
        self.max_num_seqs = max(max_tokens // self.seq_len, 1)

        max_tokens = self.max_num_seqs * self.seq_len
        self._workspace = Workspace(max_tokens, kernels.allocate_activations)
        self._buffer = kernels.allocate_activations(max_tokens, hidden_size)
        # The hidden states of the pass that used the buffer last, until that pass ends.
        self._buffer_owner: Tensor | None = None
        num_blocks = self.max_num_seqs * cdiv(self.seq_len, kernels.block_size)
        self._kv_caches = allocate_kv_cache(kernels, spec, num_blocks, loader.tower_cache_dtype)
        self._captured_layers = functools.cache(self._capture_layers)

    def forward(self, hidden_states: Tensor) -> Iterator[None]:
        """Passes [num_seqs * seq_len, hidden_size] hidden states through the layers and the final norm."""
        num_tokens = len(hidden_states)
        # A GPU is quick enough to warm up on whole sequences, and compiles its kernels for their length.
        if is_warming_up.get() and self._kernels.device.type == "cpu":
            layers = self._capture_layers(1, min(WARM_UP_TOKENS, self.seq_len))
        else:
            layers = self._captured_layers(num_tokens // self.seq_len, self.seq_len)
        for run_layer in layers:
            self._swap_in(hidden_states)
            run_layer()
            yield
        self._swap_in(hidden_states)
        self._kernels.norm(self._buffer[:num_tokens], self._final_norm, hidden_states)
        self._buffer_owner = None

    def _swap_in(self, hidden_states: Tensor) -> None:
        """Makes the buffer hold this pass's hidden states, after saving those of a suspended pass."""
        owner = self._buffer_owner
        if owner is hidden_states:
            return
        if owner is not None:
            owner.copy_(self._buffer[: len(owner)])
        self._buffer[: len(hidden_states)].copy_(hidden_states)
        self._buffer_owner = hidden_states

    def _capture_layers(self, num_seqs: int, seq_len: int) -> list[Callable[[], None]]:
        """Returns a function for each layer that runs it on the first `num_seqs` sequences of the buffer."""
        buffer = self._buffer[: num_seqs * seq_len]
        batch = _bidirectional_batch(self._kernels, [[seq_len] * num_seqs], self._kv_caches)
        return [
            self._kernels.capture(functools.partial(layer.forward, buffer, batch, self._workspace))
            for layer in self._layers
        ]


class VariableLengthTransformer:
    """Layers for one image of any size, whose buffers are freed with its pass. A CPU works in chunks."""

    def __init__(
        self,
        loader: WeightLoader,
        spec: LayerSpec,
        *,
        hidden_size: int,
        groups: Sequence[int],
        load_layer: LayerFactory = TransformerLayer,
    ) -> None:
        """Loads the layers "0", "1"... under `loader`. `groups` has each layer's attention group."""
        self._kernels = loader.kernels
        self._spec = spec
        self._cache_dtype = loader.tower_cache_dtype
        self._layers = load_layers(loader, spec, hidden_size, groups, load_layer)
        # The workspaces of unfinished passes, by their number of tokens.
        self._workspaces: weakref.WeakValueDictionary[int, Workspace] = weakref.WeakValueDictionary()

    def forward(
        self,
        hidden_states: Tensor,
        seq_lens_by_group: Sequence[Sequence[int]],
        rope_table: Tensor | None = None,
        layers: slice = slice(None),
    ) -> Iterator[None]:
        """Passes [num_tokens, hidden_size] hidden states through all the layers, or a slice of them.

        For each attention group, `seq_lens_by_group` cuts the tokens into runs that attend only within
        themselves. `rope_table` is [num_tokens, head_dim]: each token's cosines, then its sines.
        """
        kernels = self._kernels
        num_blocks = max(len(lens) * cdiv(max(lens), kernels.block_size) for lens in seq_lens_by_group)
        kv_caches = allocate_kv_cache(kernels, self._spec, num_blocks, self._cache_dtype)
        batch = _bidirectional_batch(kernels, seq_lens_by_group, kv_caches, rope_table)
        chunks = _chunks(kernels, len(hidden_states))
        workspace = self._get_workspace(chunks[0].stop)
        if len(chunks) == 1:
            for layer in self._layers[layers]:
                layer.forward(hidden_states, batch, workspace)
                yield
            return

        batches = [_slice_tokens(batch, chunk) for chunk in chunks]
        assert isinstance(self._spec.mixer, AttentionSpec)
        query_size = int(self._spec.mixer.num_heads * self._spec.mixer.head_dim)
        queries = hidden_states.new_empty(len(hidden_states), query_size)
        for layer in self._layers[layers]:
            # Every chunk's keys must be in the cache before the first chunk attends.
            for chunk, chunk_batch in zip(chunks, batches, strict=True):
                queries[chunk] = layer.project_qkv(hidden_states[chunk], chunk_batch, workspace)
                yield
            for chunk, chunk_batch in zip(chunks, batches, strict=True):
                layer.forward_from_queries(hidden_states[chunk], queries[chunk], chunk_batch, workspace)
                yield

    def _get_workspace(self, num_tokens: int) -> Workspace:
        """Returns a suspended pass's workspace if that is large enough, and otherwise a new one."""
        for max_tokens, workspace in self._workspaces.items():
            if max_tokens >= num_tokens:
                return workspace
        allocate = functools.partial(torch.empty, dtype=self._kernels.dtype, device=self._kernels.device)
        workspace = Workspace(num_tokens, allocate)
        self._workspaces[num_tokens] = workspace
        return workspace


def apply_layers(kernels: Kernels, x: Tensor, *layers: Linear | Norm) -> Tensor:
    """Returns [num_tokens, features] `x` after linear layers and norms in order, like nn.Sequential."""
    for layer in layers:
        x = x.contiguous()
        if isinstance(layer, Linear):
            out = x.new_empty(len(x), layer.out_features)
            kernels.linear(x, layer, out)
        else:
            out = torch.empty_like(x)
            kernels.norm(x, layer, out)
        x = out
    return x


def apply_layers_in_chunks(
    kernels: Kernels, x: Tensor, *layers: Linear | Norm
) -> Generator[None, None, Tensor]:
    """Like `apply_layers`, as a part of a tower's pass that yields between chunks of tokens."""
    outputs: list[Tensor] = []
    for chunk in _chunks(kernels, len(x)):
        if outputs:
            yield
        outputs.append(apply_layers(kernels, x[chunk], *layers))
    return torch.cat(outputs)


def _chunks(kernels: Kernels, num_tokens: int) -> list[slice]:
    """Cuts tokens into chunks of nearly equal size, the largest first. A GPU takes them all at once."""
    num_chunks = cdiv(num_tokens, CPU_CHUNK_TOKENS) if kernels.device.type == "cpu" else 1
    size = cdiv(num_tokens, num_chunks)
    return [slice(start, start + size) for start in range(0, num_tokens, size)]


def _slice_tokens(batch: ForwardBatch, chunk: slice) -> ForwardBatch:
    """Describes some of a batch's tokens, which still attend to all that they did."""
    return replace(
        batch,
        positions=batch.positions[chunk],
        slot_mappings=[slot_mapping[chunk] for slot_mapping in batch.slot_mappings],
        attn_metadata=[
            replace(each, seq_indices=each.seq_indices[chunk], kv_lens=each.kv_lens[chunk])
            for each in batch.attn_metadata
        ],
    )


def load_layers(
    loader: WeightLoader,
    spec: LayerSpec,
    hidden_size: int,
    groups: Sequence[int],
    load_layer: LayerFactory = TransformerLayer,
) -> list[TowerLayer]:
    """Loads a layer for each entry of `groups`, which is that layer's attention group."""
    return [
        load_layer(loader.child(str(index)), spec, hidden_size, CacheLocation(group=group))
        for index, group in enumerate(groups)
    ]


def allocate_kv_cache(kernels: Kernels, spec: LayerSpec, num_blocks: int, dtype: str) -> list[LayerKVCache]:
    """Allocates one layer's KV cache. It serves all layers, since none reads an earlier layer's keys."""
    assert isinstance(spec.mixer, AttentionSpec)
    kv_cache_spec = KVCacheSpec(1, int(spec.mixer.num_kv_heads), int(spec.mixer.head_dim), dtype=dtype)
    return kernels.allocate_kv_cache(kv_cache_spec, num_blocks)


def _bidirectional_batch(
    kernels: Kernels,
    seq_lens_by_group: Sequence[Sequence[int]],
    kv_caches: Sequence[LayerKVCache],
    rope_table: Tensor | None = None,
) -> ForwardBatch:
    """Describes packed sequences whose tokens attend in both directions, in the cache's first blocks."""
    device = kernels.device
    token_indices = torch.arange(sum(seq_lens_by_group[0]))
    slot_mappings = []
    attn_metadata = []
    for lengths in seq_lens_by_group:
        seq_lens = torch.tensor(lengths)
        seq_starts = seq_lens.cumsum(0) - seq_lens
        seq_indices = torch.arange(len(lengths)).repeat_interleave(seq_lens)
        blocks_per_seq = cdiv(max(lengths), kernels.block_size)
        block_tables = torch.arange(len(lengths) * blocks_per_seq).view(-1, blocks_per_seq)
        first_slots = seq_indices * blocks_per_seq * kernels.block_size
        slot_mapping = first_slots + token_indices - seq_starts[seq_indices]
        slot_mappings.append(slot_mapping.to(device))
        attn_metadata.append(
            AttentionMetadata(
                seq_indices=seq_indices.to(device),
                kv_lens=seq_lens[seq_indices].to(device),
                block_tables=block_tables.to(device),
                is_causal=False,
                max_query_len=max(lengths),
            )
        )
    batch = ForwardBatch(
        positions=token_indices.to(device),
        rope_tables=[] if rope_table is None else [rope_table],
        kv_caches=kv_caches,
        slot_mappings=slot_mappings,
        attn_metadata=attn_metadata,
    )
    return batch.prepared(kernels)
