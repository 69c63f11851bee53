"""Kernel calls with random operands, on any back end's device."""

import torch

from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.interface import AttentionMetadata
from triptych.kernels.quantization import QuantizedWeight

FORMATS = ("plain", "nf4", "awq", "fp8", "fp8-blocks")


def there(kernels, tensor):
    return tensor.to(kernels.device, kernels.dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


def random_weight(kind, outputs, inputs):
    if kind == "plain":
        return torch.randn(outputs, inputs) / inputs**0.5
    group = {"nf4": 64, "awq": 5, "fp8": inputs, "fp8-blocks": 32}[kind]
    scales = torch.rand(outputs, cdiv(inputs, group)) / inputs**0.5
    if kind.startswith("fp8"):
        codes = torch.randint(127, (outputs, inputs)) + 128 * torch.randint(2, (outputs, inputs))
        return QuantizedWeight(codes.byte(), None, group, scales / 64)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    if kind == "nf4":
        return QuantizedWeight(codes, torch.randn(16), group, scales)
    return QuantizedWeight(codes, torch.arange(16.0), group, scales / 4, -2 * scales)


def sequence(new, total, heads, kv_heads, head_size):
    return 2 * torch.randn(new, heads * head_size), *torch.randn(2, total, kv_heads * head_size)


def attend(kernels, sequences, kv_heads, head_size, causal=True, window=0, ranges=None, **spec):
    """Each sequence is (queries, keys, values); the queries are its last positions.

    `ranges` is a (kv_start, kv_len) for every query of the batch.
    """
    size, count = kernels.block_size, len(sequences)
    width = max(cdiv(len(keys), size) for _, keys, _ in sequences)
    tables = torch.randperm((count + 1) * width).view(-1, width)
    cache = kernels.allocate_kv_cache(KVCacheSpec(2, kv_heads, head_size, **spec), tables.numel())[1]
    # Whatever an earlier request left in a block must not matter.
    for store in (cache.keys, cache.values):
        store.fill_(255 if spec.get("is_fp8") else torch.nan)
    owners, lengths = [], []
    for index, (queries, keys, values) in zip(range(count, 0, -1), sequences, strict=True):
        positions = torch.arange(len(keys))
        slots = there(kernels, tables[index, positions // size] * size + positions % size)
        kernels.write_kv_cache(
            there(kernels, keys), None if spec.get("latent_size") else there(kernels, values), slots, cache
        )
        owners += [index] * len(queries)
        lengths += (positions[-len(queries) :] + 1).tolist() if causal else [len(keys)] * len(queries)
    kv_starts = None
    if ranges:
        kv_starts = there(kernels, torch.tensor([start for start, _ in ranges]))
        lengths = [end for _, end in ranges]
    queries = there(kernels, torch.cat([queries for queries, _, _ in sequences]))
    where = (there(kernels, each) for each in (torch.tensor(owners), torch.tensor(lengths), tables))
    attn_metadata = AttentionMetadata(*where, window, causal, int(len(queries) == count), kv_starts)
    out = queries.new_empty(
        len(queries), queries.shape[1] // head_size * (spec.get("latent_size") or head_size)
    )
    kernels.attention(queries, cache, attn_metadata, out)
    return out


def image_ranges(new, total, window, image):
    """The (kv_start, kv_len) of the last `new` positions. Those in the range `image` see to its end."""
    return [
        (max(position + 1 - window, 0), image.stop if position in image else position + 1)
        for position in range(total - new, total)
    ]
