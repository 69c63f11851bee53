"""Paged attention through the flash-attn library, and the cases that the library does not support."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.kernels.cuda.attention_metadata import CudaAttentionMetadata
from triptych.kernels.interface import LayerKVCache

BLOCK_SIZE = 256
"""The smallest KV cache block, in tokens, that flash-attn accepts."""
_MAX_HEAD_SIZE = 256
_VERSION = "2.8.3"
"""The one release that is used. 2.8.4 waits on the host in paged decoding, which a CUDA graph cannot."""


class FlashAttention:
    """The flash-attn library, if it can be imported and supports `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._library: ModuleType | None = None
        self._unavailable_reason = ""
        if dtype == torch.float32:
            self._unavailable_reason = "flash-attn takes no float32"
            return
        try:
            self._library = importlib.import_module("flash_attn")
        except ImportError as error:
            if error.name == "flash_attn":
                self._unavailable_reason = "flash-attn is not installed"
            else:
                # A build for another version of torch fails in this way.
                self._unavailable_reason = f"flash-attn does not load: {error}"
            return
        version = getattr(self._library, "__version__", "of no version")
        if version.partition("+")[0].split(".")[:3] != _VERSION.split("."):
            self._unavailable_reason = f"flash-attn is {version}, not {_VERSION}"

    def unsupported_reason(self, spec: KVCacheSpec | None) -> str:
        """Returns why flash-attn cannot be used, with the cache `spec` if given, or "" if it can."""
        if self._unavailable_reason or not spec:
            return self._unavailable_reason
        if spec.latent_size:
            return "flash-attn has no MLA"
        if spec.is_fp8:
            return "flash-attn reads no FP8 cache"
        if spec.head_size > _MAX_HEAD_SIZE or spec.head_size % 8:
            return f"flash-attn takes no heads of {spec.head_size}"
        return ""

    def attention(
        self,
        queries: Tensor,
        cache: LayerKVCache,
        attn_metadata: CudaAttentionMetadata,
        out: Tensor,
        scale: float,
    ) -> None:
        """Implements `Kernels.attention` for a batch without `kv_starts`."""
        assert self._library
        q = queries.unflatten(1, (-1, cache.spec.head_size))
        k_cache = cache.keys.transpose(1, 2)
        v_cache = cache.values.transpose(1, 2)
        sliding_window = int(attn_metadata.sliding_window)
        window_size = (sliding_window - 1, 0) if sliding_window else (-1, -1)
        if attn_metadata.max_query_len == 1:
            decode = attn_metadata.decode_inputs
            output = self._library.flash_attn_with_kvcache(
                q[:, None],
                k_cache,
                v_cache,
                cache_seqlens=decode.cache_seqlens,
                block_table=decode.block_table,
                softmax_scale=scale,
                window_size=window_size,
            )
        else:
            varlen = attn_metadata.varlen_inputs
            output = self._library.flash_attn_varlen_func(
                q,
                k_cache,
                v_cache,
                cu_seqlens_q=varlen.cu_seqlens_q,
                cu_seqlens_k=varlen.cu_seqlens_k,
                max_seqlen_q=min(int(attn_metadata.max_query_len or len(q)), len(q)),
                max_seqlen_k=varlen.block_table.shape[1] * BLOCK_SIZE,
                causal=attn_metadata.is_causal,
                block_table=varlen.block_table,
                softmax_scale=scale,
                window_size=window_size,
            )
        out.copy_(output.reshape(out.shape))
