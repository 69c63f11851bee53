"""Sizes a model's KV cache from its config, before any kernels are loaded."""

from triptych.core.kv_cache_spec import KV_CACHE_DTYPE_BYTES, KVCacheSpec, cdiv
from triptych.core.settings import Settings
from triptych.core.sizes import GIB
from triptych.models.family import Family
from triptych.models.kv_cache_layout import KVCacheLayout

_DEFAULT_KV_BYTES = 1 * GIB
_DEFAULT_NUM_STATES = 16
"""The recurrent states, of running requests or saved, for which a CPU's cache has further room by default."""
_MIN_GPU_CACHE_TOKENS = 4096
_MAX_GPU_BLOCK_SIZE = 256
_MAX_CPU_BLOCK_SIZE = 64


def kv_bytes_per_token(family: Family, settings: Settings) -> int:
    """The bytes that one rank caches for a token that is inside every layer's window."""
    layout = family.kv_cache_layout(settings.tensor_parallel_size)
    return layout.slots_per_token * _kv_bytes_per_slot(family, settings)


def kv_bytes_per_request(family: Family, settings: Settings, num_tokens: int) -> int:
    """The most bytes that one rank caches at once for a request of `num_tokens`."""
    max_step_tokens = family.max_step_tokens(settings)
    groups = family.kv_cache_layout(settings.tensor_parallel_size).groups
    num_slots = sum(group.max_tokens_held(num_tokens, max_step_tokens) for group in groups)
    return num_slots * _kv_bytes_per_slot(family, settings) + recurrent_state_bytes(family, settings)


def max_block_size(settings: Settings) -> int:
    """The most tokens in a block of the KV cache. The kernels choose the size, and are not loaded to plan."""
    return _MAX_GPU_BLOCK_SIZE if settings.is_on_gpu else _MAX_CPU_BLOCK_SIZE


def max_running_requests(family: Family, settings: Settings, cache_bytes: int) -> int:
    """How many requests of one block's tokens a cache holds, whichever block size the kernels choose."""
    layout = family.kv_cache_layout(settings.tensor_parallel_size)
    block_size = max_block_size(settings)
    block_bytes = block_size * _kv_bytes_per_slot(family, settings)
    if not settings.is_on_gpu:
        # The tuned kernels pad each head's values to a multiple of the block size.
        head_size = layout.main_spec.head_size
        block_bytes = block_bytes * (head_size + cdiv(head_size, block_size) * block_size) // (2 * head_size)
    num_blocks_needed = len(layout.groups) + cdiv(layout.state_bytes, block_bytes)
    return cache_bytes // block_bytes // num_blocks_needed


def recurrent_state_bytes(family: Family, settings: Settings) -> int:
    """The most bytes of the whole blocks in which one rank keeps a request's recurrent state."""
    block_size = max_block_size(settings)
    block_bytes = block_size * _kv_bytes_per_slot(family, settings)
    return cdiv(family.kv_cache_layout(settings.tensor_parallel_size).state_bytes, block_bytes) * block_bytes


def kv_cache_tokens(family: Family, settings: Settings, cache_bytes: int) -> int:
    """The tokens that a cache of `cache_bytes` holds beside one request's recurrent state."""
    token_bytes = max(cache_bytes - recurrent_state_bytes(family, settings), 0)
    return token_bytes // kv_bytes_per_token(family, settings)


def default_cpu_cache_bytes(layout: KVCacheLayout, request_bytes: int) -> int:
    """The size of a CPU's cache if none is given, where one request must be able to take `request_bytes`."""
    return max(_DEFAULT_KV_BYTES, request_bytes) + _DEFAULT_NUM_STATES * layout.state_bytes


def kv_cache_bytes(family: Family, settings: Settings) -> int:
    """The size of one rank's KV cache. A GPU's later grows into whatever memory is left.

    By default it has room for at least one request as long as `--max-model-len`.
    """
    if settings.kv_cache_memory_bytes:
        return settings.kv_cache_memory_bytes
    max_model_len = min(settings.max_model_len or 0, family.context_length)
    request_bytes = kv_bytes_per_request(family, settings, max_model_len)
    if not settings.is_on_gpu:
        return default_cpu_cache_bytes(family.kv_cache_layout(settings.tensor_parallel_size), request_bytes)
    min_token_bytes = _MIN_GPU_CACHE_TOKENS * kv_bytes_per_token(family, settings)
    return max(min_token_bytes + recurrent_state_bytes(family, settings), request_bytes)


def _kv_bytes_per_slot(family: Family, settings: Settings) -> int:
    """The bytes of one token in one block, on one rank."""
    layout = family.kv_cache_layout(settings.tensor_parallel_size)
    return max(cached_bytes_per_token(spec, family, settings) for spec in layout.specs)


def cached_bytes_per_token(spec: KVCacheSpec, family: Family, settings: Settings) -> int:
    """The bytes that a cache stores for one token."""
    dtype = "fp8" if spec.is_fp8 else family.dtype(settings)
    if settings.uses_tuned_kernels and not settings.is_on_gpu:
        dtype = settings.requested_dtype if spec.dtype == "auto" else spec.dtype
    return spec.values_per_token * KV_CACHE_DTYPE_BYTES.get(dtype, 4)
