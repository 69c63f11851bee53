"""Estimates the memory that a checkpoint's weights take once loaded, from its safetensors headers."""

import re

from triptych.core.settings import INTEGER_BITS, Settings
from triptych.models.family import Family, TowerSpec
from triptych.models.planning.quantized_memory import factor_bytes, integer_bytes, num_quantized_weights
from triptych.models.specs import PER_LAYER_TABLE_NAME

_FLOAT_DTYPES = ("F32", "BF16", "F16")
_NEVER_QUANTIZED_AT_LOAD = re.compile(
    r"embed|\.w[tp]e\.|lm_head|proj_out|conv\d|in_proj_[ab]|\.(gate|router|shared_expert_gate)\."
)


def element_size(family: Family, settings: Settings) -> int:
    """The bytes of one activation."""
    return 4 if family.dtype(settings) == "float32" else 2


def per_layer_table_bytes(family: Family) -> int:
    """The size of the table of per-layer embeddings, which the first rank keeps as stored. 0 without one."""
    return sum(
        each.nbytes for name, each in family.checkpoint.tensors.items() if PER_LAYER_TABLE_NAME in name
    )


def is_token_table(name: str, family: Family) -> bool:
    """Whether a tensor is the language model's table of token embeddings."""
    shape = (family.vocab_size, int(family.language_model.hidden_size))
    is_head = name.startswith(f"{family.language_model.lm_head_name}.")
    return family.checkpoint.tensors[name].shape == shape and not is_head


def weight_bytes(family: Family, settings: Settings, tower: TowerSpec | None) -> int:
    """The memory of a tower's loaded weights or, for None, of the language model's but a per-layer table."""
    total = 0
    for name in family.tensor_names(tower):
        if family.ignored_weights and re.match(family.ignored_weights, name):
            continue
        if PER_LAYER_TABLE_NAME in name:
            continue
        num_copies = 1
        if family.replicated_weights and re.match(family.replicated_weights, name):
            num_copies = settings.tensor_parallel_size
        total += num_copies * _loaded_bytes(name, family, settings, tower)
    return total


def _loaded_bytes(name: str, family: Family, settings: Settings, tower: TowerSpec | None) -> int:
    """The memory of one checkpoint tensor once it is loaded."""
    tensor = family.checkpoint.tensors[name]
    stays_packed = settings.uses_tuned_kernels
    is_quantizable = len(tensor.shape) > 1 and not _NEVER_QUANTIZED_AT_LOAD.search(name)
    if stays_packed and (num_bits := INTEGER_BITS.get(family.quantization_of(tower) or "")):
        if not tower and is_token_table(name, family):
            # The table stays in its file, and only a head that is tied to it is loaded.
            has_head = family.checkpoint.has_weight(family.language_model.lm_head_name)
            return 0 if has_head else integer_bytes(name, family.checkpoint, num_bits=8)
        if name.startswith(f"{family.language_model.lm_head_name}."):
            return integer_bytes(name, family.checkpoint, num_bits=8)
        if factor_bytes(name, family.checkpoint, tp_size=1) is not None:
            return 0
        if is_quantizable:
            return integer_bytes(name, family.checkpoint, num_bits)
    if num_weights := num_quantized_weights(name, family.checkpoint):
        return tensor.nbytes if stays_packed else num_weights * element_size(family, settings)
    num_bytes = factor_bytes(name, family.checkpoint, settings.tensor_parallel_size)
    if num_bytes is not None:
        return num_bytes if stays_packed else 0
    if family.quantization == "fp8" and is_quantizable and stays_packed:
        return tensor.numel
    # An embedding table keeps its type, unless it is also the head.
    has_head = family.checkpoint.has_weight(family.language_model.lm_head_name)
    is_table = "embed" in name and (has_head or not name.endswith("embed_tokens.weight"))
    is_converted = settings.is_on_gpu and tensor.dtype in _FLOAT_DTYPES and not is_table
    if stays_packed and not is_converted:
        return tensor.nbytes
    return tensor.numel * element_size(family, settings)
