"""Loads a model's towers, warms them up and, on a GPU, profiles their memory."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.core.sizes import format_size
from triptych.encoder.photo_time import warn_if_photos_are_slow
from triptych.kernels.cuda.memory_budget import GpuMemoryBudget, reporting_out_of_memory
from triptych.kernels.interface import Kernels
from triptych.kernels.selection import load_kernels
from triptych.models.family import Family, StreamingTowerSpec, TowerSpec
from triptych.models.towers.interface import (
    StreamingTower,
    Tower,
    TowerInputs,
    TowerStreamState,
    run_to_completion,
)
from triptych.models.towers.warm_up import WarmUpTower

logger = logging.getLogger(__name__)


@reporting_out_of_memory("encoder")
def load_towers(family: Family, settings: Settings) -> tuple[Kernels, dict[str, Tower | StreamingTower]]:
    """Returns the kernels, and warmed-up towers by modality or "text". A shared tower is loaded once."""
    if not family.towers:
        raise StartupError(f"{family.checkpoint.name} reads only text, so it needs no encoder")
    dtype = family.dtype(settings)
    kernels = load_kernels(settings, dtype)
    budget = GpuMemoryBudget.from_settings(settings)

    logger.info("loading the tower for the kernels: %s", kernels.name)
    max_tokens = settings.max_num_encoder_tokens
    towers: dict[TowerSpec, Tower | StreamingTower] = {}
    for spec in family.towers:
        if isinstance(spec, StreamingTowerSpec):
            towers[spec] = family.load_streaming_tower(
                spec, kernels, max_tokens, settings.max_encoder_streams
            )
        else:
            towers[spec] = family.load_tower(spec, kernels, max_tokens)

    logger.info("warming up")
    for tower in towers.values():
        warm_up_tower = WarmUpTower(tower) if isinstance(tower, Tower) else tower
        if not _dummy_run(warm_up_tower, tower.dummy_inputs(largest=False)).isfinite().all():
            raise StartupError(f"the encoder's warm-up failed: the embeddings are not finite in {dtype}")
    if budget:
        _profile_run(towers.values(), budget)
    warn_if_photos_are_slow(family, kernels)
    return kernels, {name: towers[spec] for name, spec in family.towers_by_input.items()}


def _dummy_run(tower: Tower | StreamingTower, inputs: TowerInputs) -> Tensor:
    """Returns the embeddings of one made-up item."""
    if isinstance(tower, StreamingTower):
        [embeddings] = tower.encode([inputs], [TowerStreamState(cache_index=0)])
    else:
        [embeddings] = run_to_completion(tower.encode([inputs]))
    return embeddings


def _profile_run(towers: Iterable[Tower | StreamingTower], budget: GpuMemoryBudget) -> None:
    """Runs each tower's largest batch. torch keeps that memory, so no other process can take it later."""
    budget.reset_peak()
    try:
        for tower in towers:
            _dummy_run(tower, tower.dummy_inputs(largest=True))
    except torch.OutOfMemoryError:
        logger.warning("the largest inputs will fail: they need more than %s", format_size(budget.limit))
    else:
        logger.info("the largest batch takes %s of %s", format_size(budget.peak), format_size(budget.limit))
