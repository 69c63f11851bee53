"""What the layers read in a forward pass besides hidden states: the batch's layout and scratch buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from triptych.kernels.interface import AttentionMetadata, Kernels, LayerKVCache


@dataclass(frozen=True)
class CacheLocation:
    """Where a layer keeps its keys and values, or its recurrent state."""

    group: int = 0
    """The index of its cache group, in `ForwardBatch.slot_mappings` and `.attn_metadata`."""
    layer: int = 0
    """Its index in `ForwardBatch.kv_caches`."""
    state_offset: int = 0
    """For a recurrent layer, the index of its first element in a request's float32 state."""


@dataclass(frozen=True)
class ForwardBatch:
    """The positions and cache locations of a packed batch of tokens."""

    positions: Tensor
    """[num_tokens] Each token's row in the rotary tables."""
    rope_tables: Sequence[Tensor]
    """A table of cosines and sines for each distinct rotary embedding of the model."""
    kv_caches: Sequence[LayerKVCache]
    slot_mappings: Sequence[Tensor]
    """For each cache group, [num_tokens] slots in which the tokens' keys and values are stored."""
    attn_metadata: Sequence[AttentionMetadata]
    """For each cache group, the cached positions that each token attends to."""
    output_indices: Tensor | None = None
    """If set, the last layer's output is read only at these tokens, each among its sequence's last."""
    state_blocks: Tensor | None = None
    """[num_blocks, block_bytes // 4] The pool as float32, for the states of recurrent layers."""

    def prepared(self, kernels: Kernels) -> "ForwardBatch":
        """Returns the batch with the attention metadata that the back end derives once for all layers."""
        return replace(self, attn_metadata=[kernels.prepare_attention(each) for each in self.attn_metadata])


class Workspace:
    """Scratch buffers for activations. Each is made at first use and never moves, as capturing needs."""

    def __init__(self, max_tokens: int, allocate: Callable[[int, int], Tensor]) -> None:
        self._max_tokens = max_tokens
        self._allocate = allocate
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def get(self, name: str, num_tokens: int, width: int) -> Tensor:
        """Returns the [num_tokens, width] buffer that all callers with this name and width share."""
        if (name, width) not in self._buffers:
            self._buffers[name, width] = self._allocate(self._max_tokens, int(width))
        return self._buffers[name, width][:num_tokens]

    def get_rows(self, name: str, num_tokens: int, rows_per_token: int, width: int) -> Tensor:
        """Like `get`, for a buffer of [num_tokens * rows_per_token, width]."""
        key = (f"{name} x {rows_per_token}", width)
        if key not in self._buffers:
            self._buffers[key] = self._allocate(self._max_tokens * rows_per_token, int(width))
        return self._buffers[key][: num_tokens * rows_per_token]

    def get_array(
        self, name: str, num_tokens: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Like `get`, for a contiguous buffer of something other than activations."""
        if (name, width) not in self._buffers:
            self._buffers[name, width] = torch.empty(self._max_tokens, width, dtype=dtype, device=device)
        return self._buffers[name, width][:num_tokens]
