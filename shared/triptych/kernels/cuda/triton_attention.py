"""Paged attention in Triton, with FlashAttention's online softmax.

In prefill, a Triton program takes one head and a tile of one sequence's tokens. In decode and with MLA, it
takes one token and many heads. When a batch has too few programs to fill the GPU, or a decoded sequence is
long, the KV positions are split among several programs (split-KV, as in Flash-Decoding), and a second kernel
merges their outputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from triptych.kernels.cuda.attention_metadata import CudaAttentionMetadata
from triptych.kernels.cuda.triton_utils import (
    PROGRAMS_TO_FILL_GPU,
    Pointer,
    Scalar,
    find_tile,
    fp8_to_float32,
    max_num_tiles,
    pad_num_segments,
    pad_to_power_of_2,
)
from triptych.kernels.interface import LayerKVCache

BLOCK_SIZE = 16
"""The size of a KV cache block, in tokens, when flash-attn is not used. The kernel reads any size."""
_MAX_KV_SPLITS = 64
_MIN_POSITIONS_PER_SPLIT = 128
_MAX_DECODE_POSITIONS_PER_SPLIT = 16384
"""Even in a batch that fills the GPU, one long sequence would otherwise finish far behind the others."""
_MERGE_BLOCK_DV = 64
_NO_SLIDING_WINDOW = 2**30
_KEY_TILE_BYTES = 8192
"""The size of a tile of keys, with which every variant fits the smallest GPUs' 99 KiB of shared memory."""
_MAX_QUERY_TILE_BYTES = 32768
"""The same for a tile of queries. It matters only for heads of 512 in float32."""


@triton.jit
def _load_kv(pointers: tl.tensor, mask: tl.tensor, q: tl.tensor, IS_FP8: tl.constexpr) -> tl.tensor:
    """Loads cached keys or values in the type of `q`."""
    cached = tl.load(pointers, mask=mask, other=0)
    return fp8_to_float32(cached).to(q.dtype) if IS_FP8 else cached


@triton.jit(do_not_specialize=["block_table_stride", "num_seqs"])
def _attention_kernel(
    q_ptr: Pointer,
    q_stride: Scalar,
    out_ptr: Pointer,
    out_stride: Scalar,
    split_out_ptr: Pointer,
    k_cache_ptr: Pointer,
    v_cache_ptr: Pointer,
    block_stride: Scalar,
    block_tables_ptr: Pointer,
    block_table_stride: Scalar,
    seq_indices_ptr: Pointer,
    kv_lens_ptr: Pointer,
    kv_starts_ptr: Pointer,
    query_lens_ptr: Pointer,
    num_seqs: Scalar,
    sliding_window: Scalar,
    scale: Scalar,
    IS_FP8: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QUERIES_PER_KV: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_DPE: tl.constexpr,
    BLOCK_SEQS: tl.constexpr,
) -> None:
    """Computes attention for BLOCK_Q tokens times BLOCK_H heads, over BLOCK_N positions at a time.

    The grid is (token tiles, head tiles, KV splits). Some pointers may be None:

    - Without `query_lens_ptr`, each program takes one token.
    - Without `v_cache_ptr` (MLA), the first V_HEAD_DIM dimensions of a key are also its value. The rest of
      the key, its positional embedding (pe), is multiplied separately.
    - Without `kv_starts_ptr`, `sliding_window` gives each token's first position.
    - With `split_out_ptr`, each split's output and log-sum-exp go there, for `_merge_splits_kernel`.

    BLOCK_DV and BLOCK_DPE are V_HEAD_DIM and HEAD_DIM - V_HEAD_DIM, padded to powers of two.
    """
    if query_lens_ptr is None:
        first_token = tl.program_id(0)
        end_token = tl.program_id(0) + 1
    else:
        _, first_token, end_token = find_tile(query_lens_ptr, num_seqs, BLOCK_Q, BLOCK_SEQS)
    if first_token < end_token:
        # Each row of the tile is one head of one token.
        rows = tl.arange(0, BLOCK_Q * BLOCK_H)[:, None]
        head_tiles_per_kv = (NUM_QUERIES_PER_KV + BLOCK_H - 1) // BLOCK_H
        kv_head = tl.program_id(1) // head_tiles_per_kv
        heads_in_group = tl.program_id(1) % head_tiles_per_kv * BLOCK_H + rows % BLOCK_H
        tokens = first_token.to(tl.int64) + rows // BLOCK_H
        heads = kv_head * NUM_QUERIES_PER_KV + heads_in_group
        row_mask = (tokens < end_token) & (heads_in_group < NUM_QUERIES_PER_KV)

        dims = tl.arange(0, BLOCK_DV)[None, :]
        dim_mask = dims < V_HEAD_DIM
        q_ptrs = q_ptr + tokens * q_stride + heads * HEAD_DIM
        q = tl.load(q_ptrs + dims, mask=row_mask & dim_mask, other=0.0)
        if v_cache_ptr is None:
            pe_dims = V_HEAD_DIM + tl.arange(0, BLOCK_DPE)[None, :]
            pe_mask = pe_dims < HEAD_DIM
            q_pe = tl.load(q_ptrs + pe_dims, mask=row_mask & pe_mask, other=0.0)

        block_table_ptr = block_tables_ptr + tl.load(seq_indices_ptr + first_token) * block_table_stride
        kv_lens = tl.load(kv_lens_ptr + tokens, mask=row_mask, other=0)
        if kv_starts_ptr is None:
            kv_starts = kv_lens - sliding_window
            first_kv_start = tl.load(kv_lens_ptr + first_token) - sliding_window
        else:
            kv_starts = tl.load(kv_starts_ptr + tokens, mask=row_mask, other=0)
            first_kv_start = tl.load(kv_starts_ptr + first_token)
        tile_start = tl.maximum(first_kv_start, 0).to(tl.int32)
        tile_end = tl.max(kv_lens).to(tl.int32)
        split_len = tl.cdiv(tile_end - tile_start, tl.num_programs(2))
        split_start = tile_start + tl.program_id(2) * split_len
        split_end = tl.minimum(tile_end, split_start + split_len)

        # The running maximum starts finite, so that a row whose scores are all masked so far makes no NaN.
        row_max = tl.full((BLOCK_Q * BLOCK_H, 1), -1e30, tl.float32)
        row_sum = tl.zeros((BLOCK_Q * BLOCK_H, 1), tl.float32)
        acc = tl.zeros((BLOCK_Q * BLOCK_H, BLOCK_DV), tl.float32)
        for start in range(split_start, split_end, BLOCK_N):
            positions = start + tl.arange(0, BLOCK_N)
            in_split = positions < split_end
            block_ids = tl.load(block_table_ptr + positions // BLOCK_SIZE, mask=in_split, other=0)
            offsets_in_block = (positions % BLOCK_SIZE * NUM_KV_HEADS + kv_head) * HEAD_DIM
            kv_offsets = (block_ids * block_stride + offsets_in_block)[:, None]
            kv_mask = in_split[:, None]

            k = _load_kv(k_cache_ptr + kv_offsets + dims, kv_mask & dim_mask, q, IS_FP8)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if v_cache_ptr is None:
                k_pe = _load_kv(k_cache_ptr + kv_offsets + pe_dims, kv_mask & pe_mask, q, IS_FP8)
                scores = tl.dot(q_pe, tl.trans(k_pe), scores, input_precision="ieee")
                v = k
            else:
                v = _load_kv(v_cache_ptr + kv_offsets + dims, kv_mask & dim_mask, q, IS_FP8)
            columns = positions[None, :]
            is_visible = (columns < split_end) & (columns < kv_lens) & (columns >= kv_starts)
            scores = tl.where(is_visible, scores * scale, -float("inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1)[:, None])
            p = tl.exp(scores - new_max)
            rescale = tl.exp(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(p, 1)[:, None]
            acc = tl.dot(p.to(v.dtype), v, acc * rescale, input_precision="ieee")

        row_sum = tl.maximum(row_sum, 1e-30)
        if split_out_ptr is None:
            out_ptrs = out_ptr + tokens * out_stride + heads * V_HEAD_DIM
            tl.store(out_ptrs + dims, acc / row_sum, mask=row_mask & dim_mask)
        else:
            head_indices = tokens * NUM_KV_HEADS * NUM_QUERIES_PER_KV + heads
            split_indices = head_indices * tl.num_programs(2) + tl.program_id(2)
            split_ptrs = split_out_ptr + split_indices * (V_HEAD_DIM + 1)
            tl.store(split_ptrs + dims, acc / row_sum, mask=row_mask & dim_mask)
            tl.store(split_ptrs + V_HEAD_DIM, row_max + tl.log(row_sum), mask=row_mask)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits_kernel(
    split_out_ptr: Pointer,
    num_splits: Scalar,
    out_ptr: Pointer,
    out_stride: Scalar,
    V_HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DV: tl.constexpr,
) -> None:
    """Merges the splits of one head of one token, weighting each by the exponential of its log-sum-exp.

    `split_out_ptr` is [num_tokens, num_heads, num_splits, V_HEAD_DIM + 1], with the log-sum-exp last.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    splits = tl.arange(0, BLOCK_SPLITS)
    dims = tl.program_id(2) * BLOCK_DV + tl.arange(0, BLOCK_DV)
    split_mask = splits < num_splits
    dim_mask = dims < V_HEAD_DIM
    head_index = token * tl.num_programs(1) + head
    split_ptrs = split_out_ptr + (head_index * num_splits + splits) * (V_HEAD_DIM + 1)
    lse = tl.load(split_ptrs + V_HEAD_DIM, mask=split_mask, other=-float("inf"))
    weights = tl.exp(lse - tl.max(lse))
    outputs = tl.load(split_ptrs[:, None] + dims, mask=split_mask[:, None] & dim_mask, other=0.0)
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
    tl.store(out_ptr + token * out_stride + head * V_HEAD_DIM + dims, merged, mask=dim_mask)


def choose_num_splits(num_programs: int, max_kv_len: int, *, is_decode: bool) -> int:
    """Returns the number of programs among which each of `num_programs` divides its KV positions."""
    wanted = PROGRAMS_TO_FILL_GPU // num_programs
    if is_decode:
        wanted = max(wanted, max_kv_len // _MAX_DECODE_POSITIONS_PER_SPLIT)
    return max(min(wanted, _MAX_KV_SPLITS, max_kv_len // _MIN_POSITIONS_PER_SPLIT), 1)


def attention(
    queries: Tensor, cache: LayerKVCache, attn_metadata: CudaAttentionMetadata, out: Tensor, scale: float
) -> None:
    """Implements `Kernels.attention` for any cache and any batch."""
    spec = cache.spec
    num_tokens = len(queries)
    block_size = cache.keys.shape[2]
    block_tables = attn_metadata.block_tables
    num_kv_heads = int(spec.num_kv_heads)
    head_dim = int(spec.head_size)
    v_head_dim = int(spec.latent_size or spec.head_size)
    num_queries_per_kv = queries.shape[1] // head_dim // num_kv_heads
    num_heads = num_kv_heads * num_queries_per_kv
    is_decode = attn_metadata.max_query_len == 1

    block_dv = pad_to_power_of_2(v_head_dim)
    head_bytes = block_dv * queries.element_size()
    block_n = min(max(_KEY_TILE_BYTES // head_bytes, 16), 64)
    if is_decode or spec.latent_size:
        query_lens = None
        num_seqs = 0
        block_q = 1
        block_h = 16
        num_token_tiles = num_tokens
    else:
        query_lens = attn_metadata.query_lens
        num_seqs = len(query_lens)
        block_q = max(min(2 * block_n, 64, _MAX_QUERY_TILE_BYTES // head_bytes), 16)
        block_h = 1
        num_token_tiles = max_num_tiles(num_tokens, num_seqs, block_q)
    num_head_tiles = num_kv_heads * triton.cdiv(num_queries_per_kv, block_h)

    max_kv_len = block_tables.shape[1] * block_size
    num_splits = choose_num_splits(num_token_tiles * num_head_tiles, max_kv_len, is_decode=is_decode)
    split_out = None
    if num_splits > 1:
        split_out = queries.new_empty(num_tokens, num_heads, num_splits, v_head_dim + 1, dtype=torch.float32)

    _attention_kernel[num_token_tiles, num_head_tiles, num_splits](
        q_ptr=queries,
        q_stride=queries.stride(0),
        out_ptr=out,
        out_stride=out.stride(0),
        split_out_ptr=split_out,
        k_cache_ptr=cache.keys,
        v_cache_ptr=None if spec.latent_size else cache.values,
        block_stride=cache.keys.stride(0),
        block_tables_ptr=block_tables,
        block_table_stride=block_tables.stride(0),
        seq_indices_ptr=attn_metadata.seq_indices,
        kv_lens_ptr=attn_metadata.kv_lens,
        kv_starts_ptr=attn_metadata.kv_starts,
        query_lens_ptr=query_lens,
        num_seqs=num_seqs,
        sliding_window=int(attn_metadata.sliding_window) or _NO_SLIDING_WINDOW,
        scale=scale,
        IS_FP8=spec.is_fp8,
        BLOCK_SIZE=block_size,
        NUM_KV_HEADS=num_kv_heads,
        NUM_QUERIES_PER_KV=num_queries_per_kv,
        HEAD_DIM=head_dim,
        V_HEAD_DIM=v_head_dim,
        BLOCK_Q=block_q,
        BLOCK_H=block_h,
        BLOCK_N=block_n,
        BLOCK_DV=block_dv,
        BLOCK_DPE=pad_to_power_of_2(head_dim - v_head_dim),
        BLOCK_SEQS=pad_num_segments(num_seqs),
        num_stages=1 if spec.latent_size else 2,
    )
    if split_out is not None:
        _merge_splits_kernel[num_tokens, num_heads, triton.cdiv(v_head_dim, _MERGE_BLOCK_DV)](
            split_out_ptr=split_out,
            num_splits=num_splits,
            out_ptr=out,
            out_stride=out.stride(0),
            V_HEAD_DIM=v_head_dim,
            BLOCK_SPLITS=_MAX_KV_SPLITS,
            BLOCK_DV=_MERGE_BLOCK_DV,
        )
