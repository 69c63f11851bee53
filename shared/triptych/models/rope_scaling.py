"""What RoPE scaling changes besides frequencies: the context length and the scale of attention."""

import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.rope_overrides import rope_type
from triptych.core.errors import StartupError
from triptych.models.specs import LanguageModelSpec, LayerSpec, MLASpec

logger = logging.getLogger(__name__)

NO_ROPE = "this model has no rotary embedding, so its rope settings cannot be overridden"
_YARN_NUMBERS = (
    "factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
)
_VLLM_YARN_FIELDS = ("attn_factor", "extrapolation_factor", "apply_yarn_scaling")
"""The fields that vLLM reads and transformers does not."""
_MAX_SCALED_CONTEXT = 1 << 24
"""The most positions that float32 tells apart."""


def attention_factor(parameters: Mapping[str, Any]) -> float:
    """Returns the factor on a rotary embedding's cosines and sines, which is 1 without YaRN."""
    if rope_type(parameters) != "yarn":
        return 1.0
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    factor = parameters["factor"]
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return _mscale(factor, parameters["mscale"]) / _mscale(factor, parameters["mscale_all_dim"])
    return _mscale(factor, 1.0)


def scaled_context_length(
    parameters: Mapping[str, Any], context_length: int, overridden: Collection[str]
) -> int:
    """Returns the context that a rotary embedding allows, given the config's `max_position_embeddings`.

    `overridden` names the rotary fields that the user has set. Linear scaling extends the context only then,
    since a checkpoint's own is part of that number already.
    """
    if rope_type(parameters) == "yarn":
        yarn = _complete_yarn(parameters, context_length)
        scaled = yarn["original_max_position_embeddings"] * yarn["factor"]
    elif rope_type(parameters) == "linear" and any(name != "rope_theta" for name in overridden):
        scaled = context_length * _checked_factor(parameters.get("factor"))
    else:
        return context_length
    if scaled > _MAX_SCALED_CONTEXT:
        raise StartupError(
            f"the rope's factor makes a context of {scaled:,.0f} tokens; the most is {_MAX_SCALED_CONTEXT:,}"
        )
    return max(context_length, int(scaled))


def apply_rope_scaling(spec: LanguageModelSpec, overridden: Collection[str]) -> LanguageModelSpec:
    """Returns a language model with YaRN's defaults filled in, and the context that its scaling allows."""
    ropes = spec.ropes
    if overridden and not ropes:
        raise StartupError(NO_ROPE)
    if any(isinstance(value, dict) for rope in ropes for value in rope.parameters.values()):
        raise StartupError("this model has one rope for all its layers, so its settings name no layer type")
    for name in _VLLM_YARN_FIELDS:
        if any(name in rope.parameters for rope in ropes):
            logger.warning("the rope's %s is ignored, as in transformers; see attention_factor", name)
    context_length = spec.max_position_embeddings
    # Gemma 3, whose windowed layers have a rope of their own, is published with its scaled context.
    if len(ropes) > 1:
        overridden = ()
    lengths = [scaled_context_length(rope.parameters, context_length, overridden) for rope in ropes]
    return replace(
        spec,
        layers=tuple(_with_yarn(layer, context_length) for layer in spec.layers),
        max_position_embeddings=max(lengths, default=context_length),
    )


def _with_yarn(layer: LayerSpec, context_length: int) -> LayerSpec:
    if not layer.rope or rope_type(layer.rope.parameters) != "yarn":
        return layer
    yarn = _complete_yarn(layer.rope.parameters, context_length)
    layer = replace(layer, rope=replace(layer.rope, parameters=yarn))
    if isinstance(layer.mixer, MLASpec):
        # DeepSeek also scales the part of a score that is not rotated.
        mscale = _mscale(yarn["factor"], yarn.get("mscale_all_dim") or 0)
        layer = replace(layer, mixer=replace(layer.mixer, score_factor=mscale**2))
    return layer


def _complete_yarn(parameters: Mapping[str, Any], context_length: int) -> dict[str, Any]:
    """Checks YaRN's parameters, and returns them with a factor and an original context."""
    for name in _YARN_NUMBERS:
        value = parameters.get(name)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < math.inf):
            raise StartupError(f"YaRN's {name} must be a number from 0 up, not {value!r}")
    original_length = parameters.get("original_max_position_embeddings") or int(context_length)
    factor = parameters.get("factor")
    if factor is None and original_length < context_length:
        factor = context_length / original_length
    return {
        **parameters,
        "factor": _checked_factor(factor),
        "original_max_position_embeddings": original_length,
    }


def _checked_factor(factor: Any) -> float:
    if type(factor) not in (int, float) or not factor >= 1:
        raise StartupError(f"rope scaling needs a factor of 1 or more, not {factor!r}")
    return float(factor)


def _mscale(factor: float, weight: float) -> float:
    """Returns the YaRN paper's factor on queries and keys, with DeepSeek's weight on the logarithm."""
    return 0.1 * weight * math.log(factor) + 1
