"""flash-attn's own Python package, over a fake of its CUDA extension that makes the real one's checks."""

import functools
import importlib
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.nn import functional

SOURCE = Path(sys.prefix) / "flash-attn"
launch_sizes = []
"""For each call, the sizes from which flash-attn plans its launch."""
_extension = types.ModuleType("flash_attn_2_cuda")


def _sequence_attention(q, k_cache, v_cache, block_table, kv_len, scale, causal, window_left, window_right):
    """Computes one sequence's attention, with the mask aligned to the last query and the last key."""

    def gather(cache):
        return cache[block_table.long()].flatten(0, 1)[:kv_len].transpose(0, 1).float()

    k = gather(k_cache)
    v = gather(v_cache)
    assert k.shape[1] == kv_len, "the block table is too short"
    distance = torch.arange(kv_len - len(q), kv_len)[:, None] - torch.arange(kv_len)
    if causal:
        window_right = 0
    within_left = (distance <= window_left) | (window_left < 0)
    within_right = (-distance <= window_right) | (window_right < 0)
    output = functional.scaled_dot_product_attention(
        q.transpose(0, 1).float(), k, v, within_left & within_right, scale=scale, enable_gqa=True
    )
    return output.transpose(0, 1).to(q.dtype)


def _check_arguments(q, k, v, block_table, batch_size, *length_tensors):
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert k.shape == v.shape
    _, block_size, num_kv_heads, head_size = k.shape
    assert block_size % 256 == 0
    assert head_size % 8 == 0
    assert head_size <= 256
    assert q.shape[-1] == head_size
    assert q.shape[-2] % num_kv_heads == 0
    for tensor in (q, k, v):
        # flash-attn loads 16 bytes at a time.
        assert tensor.stride(-1) == 1
        assert tensor.storage_offset() % 8 == 0
        assert all(stride % 8 == 0 for stride in tensor.stride()[:-1])
    assert block_table.dtype == torch.int32
    assert block_table.stride(-1) == 1
    assert len(block_table) == batch_size
    for lengths in length_tensors:
        assert lengths.dtype == torch.int32
        assert lengths.is_contiguous()
        assert lengths.dim() == 1


def varlen_fwd(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    cu_seqlens_k,
    seqused_k,
    leftpad_k,
    block_table,
    alibi_slopes,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p,
    scale,
    zero_tensors,
    causal,
    window_left,
    window_right,
    *_,
):
    _check_arguments(q, k, v, block_table, len(cu_seqlens_q) - 1, cu_seqlens_q, cu_seqlens_k)
    launch_sizes.append((len(block_table), max_seqlen_q, block_table.shape[1]))
    query_lens = cu_seqlens_q.diff().tolist()
    kv_lens = cu_seqlens_k.diff().tolist()
    assert dropout_p == 0
    assert sum(query_lens) == len(q)
    assert max(query_lens) <= max_seqlen_q
    assert max(kv_lens) <= max_seqlen_k
    assert max_seqlen_q > 1 or len(q) == len(query_lens)
    outputs = [
        _sequence_attention(queries, k, v, blocks, kv_len, scale, causal, window_left, window_right)
        for queries, blocks, kv_len in zip(q.split(query_lens), block_table, kv_lens, strict=True)
        if len(queries)
    ]
    return torch.cat(outputs), None, None, None


def fwd_kvcache(
    q,
    k,
    v,
    new_k,
    new_v,
    cache_seqlens,
    rotary_cos,
    rotary_sin,
    cache_batch_idx,
    cache_leftpad,
    block_table,
    alibi_slopes,
    out,
    scale,
    causal,
    window_left,
    window_right,
    *_,
):
    _check_arguments(q, k, v, block_table, len(q), cache_seqlens)
    launch_sizes.append((len(block_table), 1, block_table.shape[1]))
    outputs = [
        _sequence_attention(queries, k, v, blocks, kv_len, scale, causal, window_left, window_right)
        for queries, blocks, kv_len in zip(q, block_table, cache_seqlens.tolist(), strict=True)
    ]
    return torch.stack(outputs), None


@functools.cache
def _import_flash_attn():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SOURCE)
        patch.delitem(sys.modules, "flash_attn")
        patch.setitem(sys.modules, _extension.__name__, _extension)
        flash_attn = importlib.import_module("flash_attn")
    # As a registered torch operator, this function would insist on a real GPU.
    interface = flash_attn.flash_attn_interface
    interface._wrapped_flash_attn_varlen_forward = interface._flash_attn_varlen_forward._init_fn
    return flash_attn


def install(gpu, monkeypatch):
    """Makes `import flash_attn` work on a FakeGpu. Returns a list that collects the calls' names."""
    if not SOURCE.exists():
        pytest.skip("flash-attn's Python is not there; make installs it")
    calls = []

    def call(function, *args):
        calls.append(function.__name__)
        return gpu.run_kernel(function, *args)

    for function in (varlen_fwd, fwd_kvcache):
        setattr(_extension, function.__name__, functools.partial(call, function))
    monkeypatch.setitem(sys.modules, "flash_attn", _import_flash_attn())
    return calls
