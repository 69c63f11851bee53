"""The integer schemes that a GPTQ or compressed-tensors config declares, and which of them a layer has.

A layer's scheme is the one that fits its tensors' shapes. The config's targets, ignore list and `dynamic`
patterns are not matched: they use the module names of whichever transformers release did the quantizing,
and those are often not the names in the file.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.config import ConfigInt, sources_of
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv

_GPTQ_DEFAULT_GROUP_SIZE = 128


@dataclass(frozen=True)
class IntegerScheme:
    """How the weights of some linear layers were quantized to integers."""

    num_bits: int
    group_size: int
    """The number of inputs that share a scale, or 0 for all of them."""
    is_symmetric: bool
    has_activation_order: bool
    """Whether a tensor gives each input's group, because inputs were grouped by their importance."""
    is_gptq_v1: bool = False
    """Whether zero points are stored one too low."""

    def num_words(self, num_codes: int) -> int:
        """Returns the number of int32 words that hold `num_codes` codes."""
        num_bits = num_codes * self.num_bits
        return ConfigInt(cdiv(num_bits, 32), *sources_of(num_codes), *sources_of(self.num_bits))

    def num_groups(self, in_features: int) -> int:
        """Returns the number of scales that each output has."""
        num_groups = cdiv(in_features, self.group_size or in_features)
        return ConfigInt(num_groups, *sources_of(in_features), *sources_of(self.group_size))


def gptq_format(config: Mapping[str, Any]) -> str:
    """Returns the layout that a GPTQ config names, such as "gptq" (version 1), "gptq_v2" or "marlin"."""
    if config.get("is_marlin_format"):
        return "marlin"
    return str(config.get("format") or config.get("checkpoint_format") or "gptq").lower()


def weight_groups(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the groups of a compressed-tensors config that quantize weights."""
    groups = (config.get("config_groups") or {}).values()
    return [group for group in groups if group.get("weights")]


def integer_schemes(config: Mapping[str, Any]) -> list[IntegerScheme]:
    """Returns every integer scheme in a `quantization_config`."""
    if config.get("quant_method") == "gptq":
        rules = config.get("dynamic") or {}
        overrides = [rule for pattern, rule in rules.items() if rule and not pattern.startswith("-:")]
        return [_gptq_scheme(config), *(_gptq_scheme({**config, **override}) for override in overrides)]
    all_weights = [group["weights"] for group in weight_groups(config)]
    return [_compressed_tensors_scheme(each) for each in all_weights if each.get("type", "int") == "int"]


def find_gptq_scheme(checkpoint: Checkpoint, layer: str, in_features: int) -> IntegerScheme:
    """Returns the scheme that fits a layer's tensors best. Reading them reports whatever does not fit."""

    def fit(scheme: IntegerScheme) -> tuple[bool, ...]:
        return (
            _shape(checkpoint, f"{layer}.qweight")[:1] == (scheme.num_words(in_features),),
            _shape(checkpoint, f"{layer}.scales")[:1] == (scheme.num_groups(in_features),),
        )

    return max(_require_schemes(checkpoint, layer), key=fit)


def find_compressed_tensors_scheme(checkpoint: Checkpoint, name: str, in_features: int) -> IntegerScheme:
    """Works as `find_gptq_scheme` does, for the parameter `name`, such as a layer's `weight`."""
    scales_shape = _shape(checkpoint, f"{name}_scale")
    num_groups = scales_shape[-1] if len(scales_shape) > 1 else 1

    def fit(scheme: IntegerScheme) -> tuple[bool, ...]:
        return (
            _shape(checkpoint, f"{name}_packed")[-1:] == (scheme.num_words(in_features),),
            num_groups == scheme.num_groups(in_features),
            scheme.is_symmetric != (f"{name}_zero_point" in checkpoint.tensors),
            scheme.has_activation_order == (f"{name}_g_idx" in checkpoint.tensors),
        )

    return max(_require_schemes(checkpoint, name), key=fit)


def _shape(checkpoint: Checkpoint, name: str) -> tuple[int, ...]:
    return checkpoint.tensors[name].shape if name in checkpoint.tensors else ()


def _require_schemes(checkpoint: Checkpoint, name: str) -> list[IntegerScheme]:
    schemes = integer_schemes(checkpoint.quantization_config)
    if not schemes:
        raise StartupError(
            f"{name} is stored as integers, but {checkpoint.folder / 'config.json'} has no "
            "quantization_config that describes them"
        )
    return schemes


def _gptq_scheme(config: Mapping[str, Any]) -> IntegerScheme:
    group_size = _group_size(config.get("group_size", _GPTQ_DEFAULT_GROUP_SIZE))
    # With static groups, or with one group, the order changes only how the codes were chosen.
    is_reordered = config.get("desc_act") and not config.get("static_groups") and group_size
    return IntegerScheme(
        num_bits=_config_int("bits", config.get("bits", 4)),
        group_size=group_size,
        is_symmetric=bool(config.get("sym", True)),
        has_activation_order=bool(is_reordered),
        is_gptq_v1=gptq_format(config) == "gptq",
    )


def _compressed_tensors_scheme(weights: Mapping[str, Any]) -> IntegerScheme:
    group_size = _group_size(weights.get("group_size"))
    # The other orders, "weight" and "static", change only how the codes were chosen.
    is_reordered = weights.get("actorder") in ("group", "dynamic", True) and group_size
    return IntegerScheme(
        num_bits=_config_int("num_bits", weights.get("num_bits", 8)),
        group_size=group_size,
        is_symmetric=bool(weights.get("symmetric", True)),
        has_activation_order=bool(is_reordered),
    )


def _group_size(value: Any) -> int:
    return 0 if value in (None, -1) else _config_int("group_size", value)


def _config_int(name: str, value: Any) -> int:
    """Returns a field's value such that a shape error can name the field."""
    if type(value) is not int or value < 1:
        raise TypeError(f"quantization_config's {name} must be a whole number from 1 up, not {value!r}")
    return ConfigInt(value, f"quantization_config's {name} = {value}")
