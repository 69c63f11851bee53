"""Applies overrides of a config's rotary settings to its language model, however either of them is spelled.

Model cards give `rope_scaling` or `rope_parameters`, at the top of the config or in `text_config`.
"""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.config import apply_overrides
from triptych.core.errors import StartupError

_ROPE_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta")
_LANGUAGE_MODEL_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config")
"""The sub-configs in which a language model's fields may be nested, the outermost first."""
_KEPT_FIELDS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "interleaved")
"""The rotary settings that belong to the weights, and outlast a change of the rope type."""


def rope_type(parameters: Mapping[str, Any]) -> str:
    """Returns the type of a rotary embedding, which older configs call `type`."""
    return parameters.get("rope_type") or parameters.get("type") or "default"


def merge_rope(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `given` over `own`. If `given` names a rope type, the scaling of `own` is dropped."""
    if "rope_type" in given or "type" in given:
        own = {name: own[name] for name in _KEPT_FIELDS if name in own}
    return {**own, **given}


def language_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a config that describes its language model, which may be all of it."""
    return _nested_sections(config)[-1]


def overridden_rope_fields(overrides: Mapping[str, Any]) -> set[str]:
    """Returns the names of the language model's rotary fields that overrides of a config set."""
    return {name for section in _nested_sections(dict(overrides)) for name in _ROPE_FIELDS if name in section}


def override_config(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Like `apply_overrides`, but merges rotary settings into the language model's own."""
    if not overridden_rope_fields(overrides):
        return apply_overrides(config, overrides)
    own = language_model_config(config)
    fields = {name: own[name] for name in _ROPE_FIELDS if name in own}
    # The flags set the outermost fields, and so come last.
    for section in reversed(_nested_sections(dict(overrides))):
        for name in ("rope_parameters", "rope_scaling"):
            if name in section:
                fields = _with_parameters(fields, section[name], name)
        if "rope_theta" in section:
            fields = _with_theta(fields, section["rope_theta"])

    overridden = apply_overrides(_without_rope(config), _without_rope(overrides))
    language_model_config(overridden).update(fields)
    return overridden


def _without_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy without the language model's rotary fields, or any sub-config that had only those."""
    stripped = {name: value for name, value in config.items() if name not in _ROPE_FIELDS}
    for name in _LANGUAGE_MODEL_SECTIONS:
        if isinstance(stripped.get(name), dict):
            stripped[name] = _without_rope(stripped[name])
            if not stripped[name]:
                del stripped[name]
    return stripped


def _nested_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a config and each of its sub-configs on the way to the language model's."""
    sections = [config]
    for name in _LANGUAGE_MODEL_SECTIONS:
        if isinstance(sections[-1].get(name), dict):
            sections.append(sections[-1][name])
    return sections


def _with_theta(fields: dict[str, Any], theta: Any) -> dict[str, Any]:
    """Returns a config's rotary fields with another base, wherever they keep it."""
    if type(theta) not in (int, float) or not theta > 1:
        raise StartupError(f"rope_theta must be a number above 1, not {theta!r}")
    if fields.get("rope_parameters") or "rope_theta" in (fields.get("rope_scaling") or {}):
        fields = _with_parameters(fields, {"rope_theta": theta}, "rope_theta")
    return fields | {"rope_theta": theta}


def _with_parameters(fields: dict[str, Any], given: Any, name: str) -> dict[str, Any]:
    """Returns a config's rotary fields with the override `name` merged in. None turns scaling off."""
    if given is None:
        given = {"rope_type": "default"}
    if not isinstance(given, dict):
        raise StartupError(f"{name} must be a JSON object, not {given!r}")
    own = fields.get("rope_parameters") or {}
    scaling = fields.get("rope_scaling") or {}
    if _is_by_layer_type(own) or _is_by_layer_type(given):
        # As in transformers, settings that name no layer type are those of the full-attention layers.
        merged = _by_layer_type(own)
        merged["full_attention"] = merge_rope(merged.get("full_attention") or {}, scaling)
        for layer_type, parameters in _by_layer_type(given).items():
            merged[layer_type] = _overridden(merged.get(layer_type) or {}, parameters or {}, name)
    else:
        merged = _overridden(merge_rope(own, scaling), given, name)
        if not own:
            return fields | {"rope_scaling": merged}
    others = {field: value for field, value in fields.items() if field != "rope_scaling"}
    return others | {"rope_parameters": merged}


def _overridden(own: Mapping[str, Any], given: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Like `merge_rope`, but refuses an override that would do nothing, or that the weights rule out."""
    merged = merge_rope(own, given)
    if "factor" in given and rope_type(merged) in ("default", "mrope") and given["factor"] != 1:
        raise StartupError(f'{name} has a factor, so it needs a rope_type that scales, such as "yarn"')
    if rope_type(own) == "proportional" != rope_type(merged):
        raise StartupError(f"{name} cannot replace this model's proportional rope with another type")
    return merged


def _is_by_layer_type(parameters: Mapping[str, Any]) -> bool:
    return bool(parameters) and all(isinstance(value, dict) for value in parameters.values())


def _by_layer_type(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return dict(parameters) if _is_by_layer_type(parameters) else {"full_attention": parameters}
