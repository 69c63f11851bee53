"""Grows a CPU's default KV cache until a request with the model's largest picture fits, as memory allows."""

from collections.abc import Sequence
from dataclasses import replace

from triptych.core.kv_cache_spec import cdiv
from triptych.core.settings import DECODER, Settings
from triptych.core.sizes import MIB
from triptych.models.family import Family
from triptych.models.planning.kv_cache_memory import (
    default_cpu_cache_bytes,
    kv_bytes_per_request,
    kv_cache_bytes,
)

_TEXT_TOKENS = 2048
"""The room for the question and the answer beside the picture."""
_STEP_BYTES = 256 * MIB
"""A cache grows in steps, so that a small change in the machine's free memory seldom changes its size."""


def grow_default_caches(
    models: Sequence[tuple[Family, Settings]], spare_bytes: int, *, is_lone_decoder: bool
) -> list[tuple[Family, Settings]]:
    """Returns the models, with `kv_cache_memory_bytes` set where the default cache is too small.

    `spare_bytes` is the memory beyond the plan. Half of it is left for what large requests take for a while.
    """
    budget_bytes = max(spare_bytes, 0) // 2
    grown = []
    for family, settings in models:
        if num_steps := _steps_wanted(family, settings):
            num_caches = settings.tensor_parallel_size * (1 if is_lone_decoder else settings.decoder_replicas)
            added_bytes = min(num_steps, budget_bytes // num_caches // _STEP_BYTES) * _STEP_BYTES
            budget_bytes -= num_caches * added_bytes
            # Set even if nothing is added, or a decoder that the launcher starts would decide again.
            settings = replace(settings, kv_cache_memory_bytes=kv_cache_bytes(family, settings) + added_bytes)
        grown.append((family, settings))
    return grown


def _steps_wanted(family: Family, settings: Settings) -> int:
    """The number of steps by which one rank's cache falls short of a request with the largest picture."""
    settings = settings.for_stage(DECODER)
    takes_images = "image" in family.modalities and settings.media_limit("image")
    if settings.kv_cache_memory_bytes or settings.is_on_gpu or not takes_images or not family.has_decoder:
        return 0
    num_tokens = int(family.modalities["image"].tower.max_output_tokens) + _TEXT_TOKENS
    num_tokens = min(num_tokens, settings.context_length(family.context_length))
    layout = family.kv_cache_layout(settings.tensor_parallel_size)
    wanted_bytes = default_cpu_cache_bytes(layout, kv_bytes_per_request(family, settings, num_tokens))
    return max(cdiv(wanted_bytes - kv_cache_bytes(family, settings), _STEP_BYTES), 0)
