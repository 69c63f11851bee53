"""Attention through flash-attn, and when it cannot be."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.cuda.runs import Runs
from triptych.kernels.interface import LayerKVCache

PAGE = 256
_LARGEST_HEAD = 256


class Flash:
    def __init__(self, dtype: torch.dtype) -> None:
        self._library: ModuleType | None = None
        self._problem = "flash-attn takes no float32" if dtype == torch.float32 else ""
        try:
            self._library = None if self._problem else importlib.import_module("flash_attn")
        except ImportError as error:
            # A build for another torch fails here too.
            is_absent = error.name == "flash_attn"
            self._problem = (
                "flash-attn is not installed" if is_absent else f"flash-attn does not load: {error}"
            )

    def problem(self, spec: KVCacheSpec | None) -> str:
        if self._problem or not spec:
            return self._problem
        if spec.latent_size:
            return "flash-attn has no MLA"
        if spec.is_fp8:
            return "flash-attn reads no FP8 cache"
        if spec.head_size > _LARGEST_HEAD or spec.head_size % 8:
            return f"flash-attn takes no heads of {spec.head_size}"
        return ""

    def attend(self, queries: Tensor, cache: LayerKVCache, runs: Runs, out: Tensor, scale: float) -> None:
        assert self._library
        heads = queries.unflatten(1, (-1, cache.spec.head_size))
        keys, values = cache.keys.transpose(1, 2), cache.values.transpose(1, 2)
        options = {
            "softmax_scale": scale,
            "window_size": (int(runs.sliding_window) - 1, 0) if runs.sliding_window else (-1, -1),
        }
        if runs.max_query_len == 1:
            lengths, tables = runs.by_row
            attended = self._library.flash_attn_with_kvcache(
                heads[:, None], keys, values, cache_seqlens=lengths, block_table=tables, **options
            )
        else:
            rows, positions, tables = runs.by_run
            longest = int(runs.max_query_len or len(heads)), tables.shape[1] * PAGE
            attended = self._library.flash_attn_varlen_func(
                heads,
                keys,
                values,
                rows,
                positions,
                *longest,
                causal=runs.is_causal,
                block_table=tables,
                **options,
            )
        out.copy_(attended.reshape(out.shape))
