"""flash-attn's own Python, over a stand-in for its CUDA library that enforces what the real one does."""

import importlib
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.nn import functional

SOURCE = Path(sys.prefix) / "flash-attn"


def _attend(queries, keys, values, table, length, scale, causal, left, right):
    """One sequence. Masks are aligned to the last query and the last key."""
    keys, values = (
        each[table.long()].flatten(0, 1)[:length].transpose(0, 1).float() for each in (keys, values)
    )
    assert keys.shape[1] == length, "the block table is too short"
    distance = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
    right = 0 if causal else right
    mask = ((distance <= left) | (left < 0)) & ((-distance <= right) | (right < 0))
    heads = queries.transpose(0, 1).float()
    attended = functional.scaled_dot_product_attention(
        heads, keys, values, mask, scale=scale, enable_gqa=True
    )
    return attended.transpose(0, 1).to(queries.dtype)


def _require(q, k, v, table, batch, *lengths):
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert k.shape == v.shape
    (_, page, kv_heads, size), heads = k.shape, q.shape[-2]
    assert (page % 256, size % 8, heads % kv_heads, q.shape[-1]) == (0, 0, 0, size)
    assert size <= 256
    for each in (q, k, v):
        # It loads 16 bytes at a time.
        assert each.stride(-1) == 1
        assert not any(stride % 8 for stride in (each.storage_offset(), *each.stride()[:-1]))
    assert (table.dtype, table.stride(-1), len(table)) == (torch.int32, 1, batch)
    assert all(each.dtype == torch.int32 and each.is_contiguous() and each.dim() == 1 for each in lengths)


def _varlen_fwd(q, k, v, out, starts_q, starts_k, used, leftpad, table, alibi, most_q, most_k, dropout, scale, zero, causal, left, right, *_):  # fmt: skip # noqa: E501
    _require(q, k, v, table, len(starts_q) - 1, starts_q, starts_k)
    rows, lengths = starts_q.diff().tolist(), starts_k.diff().tolist()
    assert (sum(rows), dropout) == (len(q), 0)
    assert max(rows) <= most_q
    assert max(lengths) <= most_k
    assert most_q > 1 or len(q) == len(rows)
    runs = zip(q.split(rows), table, lengths, strict=True)
    attended = [_attend(own, k, v, *run, scale, causal, left, right) for own, *run in runs if len(own)]
    return torch.cat(attended), None, None, None


def _fwd_kvcache(q, k, v, new_k, new_v, lengths, cos, sin, indices, leftpad, table, alibi, out, scale, causal, left, right, *_):  # fmt: skip # noqa: E501
    _require(q, k, v, table, len(q), lengths)
    runs = zip(q, table, lengths.tolist(), strict=True)
    return torch.stack([_attend(own, k, v, *run, scale, causal, left, right) for own, *run in runs]), None


_library = types.ModuleType("flash_attn_2_cuda")
_loaded = []


def install(gpu, monkeypatch):
    """Returns the list to which each call's name is added."""
    if not SOURCE.exists():
        pytest.skip("flash-attn's Python is not there; make installs it")
    if not _loaded:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(SOURCE)
            patch.delitem(sys.modules, "flash_attn")
            patch.setitem(sys.modules, _library.__name__, _library)
            _loaded.append(importlib.import_module("flash_attn"))
        # As a torch operator, it would insist on a real GPU.
        interface = _loaded[0].flash_attn_interface
        interface._wrapped_flash_attn_varlen_forward = interface._flash_attn_varlen_forward._init_fn
    calls = []
    for function in (_varlen_fwd, _fwd_kvcache):

        def call(*args, function=function):
            calls.append(function.__name__[1:])
            return gpu.native(function, *args)

        setattr(_library, function.__name__[1:], call)
    monkeypatch.setitem(sys.modules, "flash_attn", _loaded[0])
    return calls
