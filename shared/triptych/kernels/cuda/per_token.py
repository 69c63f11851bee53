"""The Triton kernels that treat each token by itself: norms, rotary embedding and the KV cache write.

Each reads its input once and computes in float32. A Triton program takes BLOCK_M rows, padded to BLOCK_D
columns. A row is one head of one token, or in the KV cache write a whole token.
"""

import triton
import triton.language as tl
from torch import Tensor

from triptych.kernels.cuda.triton_utils import Pointer, Scalar, float_to_fp8, pad_to_power_of_2
from triptych.kernels.interface import LayerKVCache, Norm

_ELEMENTS_PER_PROGRAM = 2048


def _rows_per_program(row_size: int) -> int:
    return max(_ELEMENTS_PER_PROGRAM // pad_to_power_of_2(row_size), 1)


@triton.jit(do_not_specialize=["num_rows"])
def _norm_kernel(
    x_ptr: Pointer,
    x_stride: Scalar,
    out_ptr: Pointer,
    out_stride: Scalar,
    weight_ptr: Pointer,
    bias_ptr: Pointer,
    eps: Scalar,
    num_rows: Scalar,
    ADD: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Applies LayerNorm to each head, or RMSNorm if `bias_ptr` is None."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    tokens = rows // NUM_HEADS
    columns = rows % NUM_HEADS * HEAD_DIM + dims
    dim_mask = dims < HEAD_DIM
    mask = (rows < num_rows) & dim_mask
    x = tl.load(x_ptr + tokens * x_stride + columns, mask=mask, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        mean = tl.sum(x, 1)[:, None] / HEAD_DIM
        x = tl.where(mask, x - mean, 0.0)
    variance = tl.sum(x * x, 1)[:, None] / HEAD_DIM
    y = x * tl.rsqrt(variance + eps)
    y *= tl.load(weight_ptr + dims, mask=dim_mask, other=0.0).to(tl.float32)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + dims, mask=dim_mask, other=0.0).to(tl.float32)
    out_ptrs = out_ptr + tokens * out_stride + columns
    if ADD:
        y += tl.load(out_ptrs, mask=mask, other=0.0).to(tl.float32)
    tl.store(out_ptrs, y, mask=mask)


def norm(x: Tensor, layer: Norm, out: Tensor, *, add: bool) -> None:
    """Implements `Kernels.norm`."""
    head_dim = len(layer.weight)
    num_heads = x.shape[1] // head_dim
    num_rows = len(x) * num_heads
    block_m = _rows_per_program(head_dim)
    _norm_kernel[(triton.cdiv(num_rows, block_m),)](
        x_ptr=x,
        x_stride=x.stride(0),
        out_ptr=out,
        out_stride=out.stride(0),
        weight_ptr=layer.weight,
        bias_ptr=layer.bias,
        eps=float(layer.eps),
        num_rows=num_rows,
        ADD=add,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=block_m,
        BLOCK_D=pad_to_power_of_2(head_dim),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _rotary_embedding_kernel(
    x_ptr: Pointer,
    x_stride: Scalar,
    positions_ptr: Pointer,
    cos_sin_cache_ptr: Pointer,
    num_rows: Scalar,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF_DIM: tl.constexpr,
    IS_NEOX_STYLE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Rotates the first 2 * HALF_DIM dimensions of each head in place."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    tokens = rows // NUM_HEADS
    row_mask = rows < num_rows
    mask = row_mask & (dims < HALF_DIM)
    positions = tl.load(positions_ptr + tokens, mask=row_mask, other=0)
    cos_ptrs = cos_sin_cache_ptr + positions * 2 * HALF_DIM + dims
    cos = tl.load(cos_ptrs, mask=mask, other=0.0).to(tl.float32)
    sin = tl.load(cos_ptrs + HALF_DIM, mask=mask, other=0.0).to(tl.float32)
    head_ptrs = x_ptr + tokens * x_stride + rows % NUM_HEADS * HEAD_DIM
    if IS_NEOX_STYLE:
        x1_ptrs = head_ptrs + dims
        x2_ptrs = x1_ptrs + HALF_DIM
    else:
        x1_ptrs = head_ptrs + 2 * dims
        x2_ptrs = x1_ptrs + 1
    x1 = tl.load(x1_ptrs, mask=mask, other=0.0).to(tl.float32)
    x2 = tl.load(x2_ptrs, mask=mask, other=0.0).to(tl.float32)
    tl.store(x1_ptrs, x1 * cos - x2 * sin, mask=mask)
    tl.store(x2_ptrs, x2 * cos + x1 * sin, mask=mask)


def rotary_embedding(
    x: Tensor, positions: Tensor, cos_sin_cache: Tensor, head_size: int | None, *, is_neox_style: bool
) -> None:
    """Implements `Kernels.rotary_embedding`."""
    rotary_dim = cos_sin_cache.shape[1]
    head_dim = int(head_size or rotary_dim)
    num_heads = x.shape[1] // head_dim
    num_rows = len(x) * num_heads
    block_m = _rows_per_program(rotary_dim)
    _rotary_embedding_kernel[(triton.cdiv(num_rows, block_m),)](
        x_ptr=x,
        x_stride=x.stride(0),
        positions_ptr=positions,
        cos_sin_cache_ptr=cos_sin_cache,
        num_rows=num_rows,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        HALF_DIM=rotary_dim // 2,
        IS_NEOX_STYLE=is_neox_style,
        BLOCK_M=block_m,
        BLOCK_D=pad_to_power_of_2(rotary_dim // 2),
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _write_kv_cache_kernel(
    k_ptr: Pointer,
    k_stride: Scalar,
    v_ptr: Pointer,
    v_stride: Scalar,
    slot_mapping_ptr: Pointer,
    k_cache_ptr: Pointer,
    v_cache_ptr: Pointer,
    block_stride: Scalar,
    num_tokens: Scalar,
    IS_FP8: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Copies each token's key and value, KV_DIM wide over all heads, to its slot unless that is -1."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    slots = tl.load(slot_mapping_ptr + tokens, mask=tokens < num_tokens, other=-1)
    cache_offsets = slots // BLOCK_SIZE * block_stride + slots % BLOCK_SIZE * KV_DIM + dims
    mask = (slots >= 0) & (dims < KV_DIM)
    k = tl.load(k_ptr + tokens * k_stride + dims, mask=mask, other=0.0)
    tl.store(k_cache_ptr + cache_offsets, float_to_fp8(k) if IS_FP8 else k, mask=mask)
    if v_ptr is not None:
        v = tl.load(v_ptr + tokens * v_stride + dims, mask=mask, other=0.0)
        tl.store(v_cache_ptr + cache_offsets, float_to_fp8(v) if IS_FP8 else v, mask=mask)


def write_kv_cache(keys: Tensor, values: Tensor | None, slot_mapping: Tensor, cache: LayerKVCache) -> None:
    """Implements `Kernels.write_kv_cache`."""
    num_tokens, kv_dim = keys.shape
    block_m = _rows_per_program(kv_dim)
    _write_kv_cache_kernel[(triton.cdiv(num_tokens, block_m),)](
        k_ptr=keys,
        k_stride=keys.stride(0),
        v_ptr=values,
        v_stride=0 if values is None else values.stride(0),
        slot_mapping_ptr=slot_mapping,
        k_cache_ptr=cache.keys,
        v_cache_ptr=cache.values,
        block_stride=cache.keys.stride(0),
        num_tokens=num_tokens,
        IS_FP8=cache.spec.is_fp8,
        BLOCK_SIZE=cache.keys.shape[2],
        KV_DIM=kv_dim,
        BLOCK_M=block_m,
        BLOCK_D=pad_to_power_of_2(kv_dim),
    )
