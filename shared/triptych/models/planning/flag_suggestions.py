"""Finds the flags with which a deployment would fit in memory, and builds the error that suggests them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from triptych.core.errors import StartupError
from triptych.core.settings import Settings, flag
from triptych.core.sizes import MIB, format_size
from triptych.models.family import Family
from triptych.models.planning.kv_cache_memory import kv_cache_bytes, kv_cache_tokens, recurrent_state_bytes
from triptych.models.planning.memory_plan import format_parts

Overrides = dict[str, Any]
"""New values for fields of `Settings`, by field name."""
_MIN_SUGGESTED_KV_CACHE_MIB = 64
_MEMORY_SAVING_OVERRIDES: Overrides = {
    "max_num_batched_tokens": 256,
    "max_encoder_streams": 1,
    "encoder_cache_bytes": 0,
    "encoder_replicas": 1,
    "decoder_replicas": 1,
    "max_num_seqs": 16,
    "quantization": "fp8",
    "encoder_device": "cpu",
    "device": "cpu",
}
"""The settings that an out-of-memory error may suggest besides a smaller KV cache, least drastic first."""


def out_of_memory_error(
    memory_name: str, required: Counter[str], available_bytes: int, suggestion: str | None
) -> StartupError:
    """Builds the error for a deployment that does not fit, with any flags that `suggest_flags` found."""
    advice = f"it would fit with {suggestion}" if suggestion else "no flag would make it fit"
    return StartupError(
        f"not enough {memory_name}: {format_size(required.total())} is needed and "
        f"{format_size(available_bytes)} is available ({format_parts(required)}); {advice}"
    )


def suggest_flags(models: Sequence[tuple[Family, Settings]], fits: Callable[[Overrides], bool]) -> str | None:
    """Returns the least drastic flags that make the models fit, as a command line, or None if none do."""
    decoders = [(family, settings) for family, settings in models if family.has_decoder]
    # Without a decoder any size will do, but 0 would mean that nothing fits.
    requested_bytes = max((kv_cache_bytes(*decoder) for decoder in decoders), default=1)
    state_bytes = max((recurrent_state_bytes(*decoder) for decoder in decoders), default=0)

    def largest_kv_cache(overrides: Overrides) -> int:
        """Shrinks the KV cache a tenth at a time until it fits. Returns its bytes, or 0 if it never does."""
        num_bytes = requested_bytes
        while num_bytes and not fits(overrides | {"kv_cache_memory_bytes": num_bytes}):
            smaller_mib = num_bytes // MIB * 9 // 10
            if smaller_mib < _MIN_SUGGESTED_KV_CACHE_MIB + state_bytes // MIB:
                return 0
            num_bytes = smaller_mib * MIB
        return num_bytes

    candidates = dict(_MEMORY_SAVING_OVERRIDES)
    if any(family.checkpoint.quantization_config or family.quantization for family, _ in models):
        del candidates["quantization"]

    # Add overrides in order until some KV cache fits.
    overrides: Overrides = {}
    remaining = list(candidates)
    while not largest_kv_cache(overrides):
        if not remaining:
            return None
        name = remaining.pop(0)
        overrides[name] = candidates[name]

    # Drop the overrides that turn out not to be needed, the most drastic first.
    for name in reversed(list(overrides)):
        others = {other: value for other, value in overrides.items() if other != name}
        if largest_kv_cache(others):
            overrides = others

    cache_bytes = largest_kv_cache(overrides)
    if cache_bytes < requested_bytes:
        overrides["kv_cache_memory_bytes"] = f"{cache_bytes // MIB}MiB"
        num_tokens = min(kv_cache_tokens(family, settings, cache_bytes) for family, settings in decoders)
        max_model_len = max(settings.context_length(family.context_length) for family, settings in decoders)
        if num_tokens < max_model_len:
            overrides["max_model_len"] = num_tokens // 256 * 256 or num_tokens
    return " ".join(f"{flag(name)} {value}" for name, value in overrides.items())
