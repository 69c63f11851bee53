"""Warns at start if a phone photo would take a CPU a minute or more, and names settings that are quicker."""

import json
import logging
import math
import pkgutil
import time

import torch

from triptych.kernels.interface import Kernels
from triptych.models.family import Family, ResizableImageSpec
from triptych.models.photo_cost import PHOTO_HEIGHT, PHOTO_WIDTH, PhotoCost
from triptych.models.towers.transformer import CPU_CHUNK_TOKENS

logger = logging.getLogger(__name__)

_SLOW_SECONDS = 60
_QUICK_SECONDS = 20
_GEMM_FEATURES = 512
_GEMM_RUNS = 20
"""The fastest run counts, since the other services are loading on the same cores."""


def warn_if_photos_are_slow(family: Family, kernels: Kernels) -> None:
    """Logs a warning if a phone photo is slow on this CPU and `--mm-processor-kwargs` can help."""
    images = family.modalities.get("image")
    if kernels.device.type != "cpu" or not isinstance(images, ResizableImageSpec):
        return
    costs: list[PhotoCost] = pkgutil.resolve_name(images.photo_costs)(family.checkpoint)
    current = costs[0]
    cheaper = [cost for cost in costs if cost.flops < current.flops]
    if not cheaper:
        return
    flops_per_second = measure_gemm_rate(kernels)
    if current.flops < _SLOW_SECONDS * flops_per_second:
        return

    # The most detail that is quick or, if none is, the least.
    max_flops = max(_QUICK_SECONDS * flops_per_second, min(cost.flops for cost in cheaper))
    suggested = max((cost for cost in cheaper if cost.flops <= max_flops), key=lambda cost: cost.flops)
    logger.warning(
        "a %d x %d phone photo will take this CPU about %s to encode; with --mm-processor-kwargs '%s' "
        "it would be seen in less detail, and take about %s",
        PHOTO_WIDTH,
        PHOTO_HEIGHT,
        _format_duration(current.flops / flops_per_second),
        json.dumps({**family.checkpoint.processor_overrides, **suggested.mm_processor_kwargs}),
        _format_duration(suggested.flops / flops_per_second),
    )


def measure_gemm_rate(kernels: Kernels) -> float:
    """Returns the floating-point operations a second of a CPU's kernels, in a GEMM like a tower's."""
    layer = kernels.pack(torch.ones(_GEMM_FEATURES, _GEMM_FEATURES, dtype=torch.bfloat16))
    x = torch.ones(CPU_CHUNK_TOKENS, _GEMM_FEATURES, dtype=kernels.dtype)
    out = torch.empty_like(x)
    seconds = math.inf
    for _ in range(_GEMM_RUNS):
        start = time.perf_counter()
        kernels.linear(x, layer, out)
        seconds = min(seconds, time.perf_counter() - start)
    return 2 * CPU_CHUNK_TOKENS * _GEMM_FEATURES**2 / seconds


def _format_duration(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{round(seconds / 60)} minutes"
