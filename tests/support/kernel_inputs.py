"""Random operands for kernel tests, and an attention call that sets up its own cache on any back end."""

from typing import NamedTuple

import torch

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.interface import AttentionMetadata
from triptych.kernels.quantization import FP8, CodeType, QuantizedWeight

QUANTIZED_FORMATS = ("nf4", "awq", "fp8", "fp8-blocks", "int4-ordered", "int8", "int8-ordered")
MIXED_FORMATS = (("plain", "awq"), ("int8", "plain"), ("int4-ordered", "int4-ordered"))
"""Pairs of formats whose random weights cannot be concatenated."""


class Sequence(NamedTuple):
    """One sequence's attention inputs. The queries are those of its last positions."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor


def copy_to(kernels, tensor):
    """Copies a tensor to a back end's device and, if it holds floats, to the back end's dtype."""
    dtype = kernels.dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.to(kernels.device, dtype, copy=True)


def random_weight(weight_format, out_features, in_features):
    """Returns a weight in the format "plain" or in one of QUANTIZED_FORMATS."""
    shape = (out_features, in_features)
    if weight_format == "plain":
        return torch.randn(shape) / in_features**0.5
    group_sizes = {"nf4": 64, "awq": 5, "fp8": in_features, "int8": in_features}
    group_size = group_sizes.get(weight_format, 32)
    scales = torch.rand(out_features, cdiv(in_features, group_size)) / in_features**0.5
    if weight_format.startswith("fp8"):
        codes = torch.randint(127, shape) + 128 * torch.randint(2, shape)
        return QuantizedWeight(codes.byte(), CodeType.FP8, group_size, scales / 64)
    if weight_format == "nf4":
        codes = torch.randint(16, shape, dtype=torch.uint8)
        return QuantizedWeight(codes, CodeType.TABLE4, group_size, scales, table=torch.randn(16))
    code_type, limit = (CodeType.INT8, 128) if weight_format.startswith("int8") else (CodeType.INT4, 8)
    codes = torch.randint(-limit, limit, shape, dtype=torch.int8).view(torch.uint8)
    offsets = scales / 3 if weight_format in ("awq", "int8-ordered") else None
    order = torch.randperm(in_features).int() // group_size if weight_format.endswith("ordered") else None
    return QuantizedWeight(codes, code_type, group_size, 2 * scales / limit, offsets, group_indices=order)


def fp8_rounding_cases():
    """Returns every positive FP8 number, values between them, and values out of FP8's range."""
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    midpoints = (exact[1:] + exact[:-1]) / 2
    return torch.cat([exact, midpoints, exact * 1.01, torch.tensor([1e9, 1e-9])])


def random_sequence(query_len, kv_len, num_heads, num_kv_heads, head_size):
    queries = 2 * torch.randn(query_len, num_heads * head_size)
    keys, values = torch.randn(2, kv_len, num_kv_heads * head_size)
    return Sequence(queries, keys, values)


def sliding_window_ranges(query_len, kv_len, sliding_window, image=range(0)):
    """Returns each query's (kv_start, kv_len). Queries at the positions `image` attend to the image's end."""
    ranges = []
    for position in range(kv_len - query_len, kv_len):
        start = max(position + 1 - sliding_window, 0)
        end = image.stop if position in image else position + 1
        ranges.append((start, end))
    return ranges


def run_attention(
    kernels,
    sequences,
    num_kv_heads,
    head_size,
    *,
    is_causal=True,
    sliding_window=0,
    kv_ranges=None,
    cache_dtype="auto",
    latent_size=0,
):
    """Writes the sequences to shuffled blocks of a new cache, and returns the attention of all their queries.

    `kv_ranges` gives a (kv_start, kv_len) for every query of the batch.
    """
    block_size = kernels.block_size
    num_seqs = len(sequences)
    max_num_blocks = max(cdiv(len(sequence.keys), block_size) for sequence in sequences)
    block_tables = torch.randperm((num_seqs + 1) * max_num_blocks).view(-1, max_num_blocks)
    spec = KVCacheSpec(2, num_kv_heads, head_size, latent_size=latent_size, dtype=cache_dtype)
    cache = kernels.allocate_kv_cache(spec, block_tables.numel())[1]
    # Whatever an earlier request left in a block must not matter.
    for cached in (cache.keys, cache.values):
        cached.fill_(torch.nan if cached.is_floating_point() else -1 if cached.is_signed() else 255)

    seq_indices = []
    kv_lens = []
    # The batch's order is the reverse of the block tables', and the first table is unused.
    for seq_index, (queries, keys, values) in zip(range(num_seqs, 0, -1), sequences, strict=True):
        positions = torch.arange(len(keys))
        slot_mapping = block_tables[seq_index, positions // block_size] * block_size + positions % block_size
        values = None if latent_size else copy_to(kernels, values)
        kernels.write_kv_cache(copy_to(kernels, keys), values, copy_to(kernels, slot_mapping), cache)
        seq_indices += [seq_index] * len(queries)
        if is_causal:
            kv_lens += (positions[-len(queries) :] + 1).tolist()
        else:
            kv_lens += [len(keys)] * len(queries)
    kv_starts = None
    if kv_ranges:
        kv_starts = copy_to(kernels, torch.tensor([start for start, _ in kv_ranges]))
        kv_lens = [end for _, end in kv_ranges]

    queries = copy_to(kernels, torch.cat([sequence.queries for sequence in sequences]))
    attn_metadata = AttentionMetadata(
        seq_indices=copy_to(kernels, torch.tensor(seq_indices)),
        kv_lens=copy_to(kernels, torch.tensor(kv_lens)),
        block_tables=copy_to(kernels, block_tables),
        sliding_window=sliding_window,
        is_causal=is_causal,
        max_query_len=1 if len(queries) == num_seqs else 0,
        kv_starts=kv_starts,
    )
    num_heads = queries.shape[1] // head_size
    out = queries.new_empty(len(queries), num_heads * (latent_size or head_size))
    kernels.attention(queries, cache, attn_metadata, out)
    return out
