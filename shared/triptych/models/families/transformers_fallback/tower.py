"""The tower of a transformers model: its `get_image_features`, with our linear layers and attention."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from triptych.core.errors import invalid
from triptych.core.kv_cache_spec import KVCacheSpec, cdiv
from triptych.kernels.interface import AttentionMetadata
from triptych.kernels.transfer import to_device
from triptych.models.families.transformers_fallback.image_probe import probe_image
from triptych.models.families.transformers_fallback.language_model import to_rows
from triptych.models.families.transformers_fallback.model import Model, attending_with, refusing
from triptych.models.families.transformers_fallback.modules import materialize
from triptych.models.families.transformers_fallback.processor import (
    SAMPLE_SIZE,
    TransformersImageProcessor,
)
from triptych.models.families.transformers_fallback.tower_inputs import (
    SHAPES,
    VALUES,
    pack_inputs,
    unpack_inputs,
)
from triptych.models.families.transformers_fallback.vision import get_image_features, use_tower_attention
from triptych.models.families.transformers_fallback.weights import CheckpointSource
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass

_VALUES_PER_PATCH = 3 * 16 * 16
"""A typical patch's size. The batcher only compares items by their number of patches."""


class TransformersTower(Tower):
    """Encodes one whole image at a time. transformers' forward pass cannot be left between layers."""

    max_num_seqs = 1

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        self._checkpoint = family.checkpoint
        self._kernels = loader.kernels
        self.input_specs = dict.fromkeys((VALUES, SHAPES), InputSpec.fixed(1))
        if loader.reader.is_dry_run:
            with refusing(self._checkpoint, "a dry run on an image"):
                probe_image(self._checkpoint, TransformersImageProcessor(self._checkpoint))
        self.model = Model(self._checkpoint, self._kernels.dtype)
        materialize(self.model, CheckpointSource(self.model, loader), self.model.is_in_tower)
        use_tower_attention(self.model)

    def seq_len(self, inputs: TowerInputs) -> int:
        return cdiv(inputs[VALUES].numel(), _VALUES_PER_PATCH)

    def check_inputs(self, inputs: TowerInputs) -> None:
        if inputs.keys() != self.input_specs.keys() or any(
            each.shape[:-1] != (1,) for each in inputs.values()
        ):
            raise invalid("input", f"the tower takes one row each of {list(self.input_specs)}")

    def dummy_inputs(self, *, largest: bool) -> TowerInputs:
        processor = TransformersImageProcessor(self._checkpoint)
        size = processor.largest_size() if largest else SAMPLE_SIZE
        _, tensors = processor.process(Image.new("RGB", size))
        return {name: torch.from_numpy(array) for name, array in pack_inputs(tensors).items()}

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        embeddings = []
        for item in items:
            yield
            tensors = {name: self._to_device(tensor) for name, tensor in unpack_inputs(item).items()}
            with attending_with(self._attend):
                embeddings.append(get_image_features(self.model, tensors).to(self._kernels.dtype))
        return embeddings

    def _to_device(self, tensor: Tensor) -> Tensor:
        tensor = to_device(tensor, self._kernels.device)
        return tensor.to(self._kernels.dtype) if tensor.is_floating_point() else tensor

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        """Attends on the kernels where nothing is masked, since on a CPU torch has only one thread."""
        is_causal = options.get("is_causal")
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        is_plain = not is_causal and options.get("position_bias") is None and options.get("softcap") is None
        if (
            query.device.type == "cpu"
            and is_plain
            and query.shape == key.shape == value.shape
            and _masks_nothing(mask)
        ):
            return torch.stack(
                [
                    self._attend_fully(*each, options.get("scaling"))
                    for each in zip(query, key, value, strict=True)
                ]
            )
        return sdpa_attention_forward(module, query, key, value, mask, **options)[0]

    def _attend_fully(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Takes one sequence's [heads, tokens, head_dim], and returns [tokens, heads, head_dim]."""
        kernels = self._kernels
        num_heads, num_tokens, head_dim = query.shape
        num_blocks = cdiv(num_tokens, kernels.block_size)
        [cache] = kernels.allocate_kv_cache(KVCacheSpec(1, num_heads, head_dim), num_blocks)
        queries, keys, values = (to_rows(each[None], kernels.dtype) for each in (query, key, value))
        kernels.write_kv_cache(keys, values, torch.arange(num_tokens), cache)
        attn_metadata = AttentionMetadata(
            seq_indices=torch.zeros(num_tokens, dtype=torch.int64),
            kv_lens=torch.full((num_tokens,), num_tokens),
            block_tables=torch.arange(num_blocks)[None],
            is_causal=False,
        )
        out = torch.empty_like(queries)
        kernels.attention(queries, cache, attn_metadata, out, scale=scale)
        return out.view(num_tokens, num_heads, head_dim)


def _masks_nothing(mask: Tensor | None) -> bool:
    """Whether a mask, boolean or additive, lets every token see every other."""
    if mask is None:
        return True
    return bool(mask.all() if mask.dtype == torch.bool else not mask.any())
