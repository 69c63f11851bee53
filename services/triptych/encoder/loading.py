"""From a checkpoint to a tower that has run a batch."""

import functools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.core.sizes import format_size
from triptych.kernels.cuda.memory_budget import GpuMemoryBudget, reporting_out_of_memory
from triptych.kernels.selection import load_kernels
from triptych.models.family import Family, StreamingTowerSpec
from triptych.models.towers.interface import StreamingTower, Tower, TowerStreamState

logger = logging.getLogger(__name__)


@reporting_out_of_memory("encoder")
def load_tower(family: Family, settings: Settings) -> Tower | StreamingTower:
    if not family.modalities:
        raise StartupError(f"{settings.model} reads only text, so it needs no encoder")
    kernels, rows = load_kernels(settings, family.dtype(settings)), settings.max_num_encoder_tokens
    budget = GpuMemoryBudget.of(settings)
    logger.info("loading the tower for the kernels: %s", kernels.name)
    tower: Tower | StreamingTower
    encode: Callable[[Tensor], Tensor]
    if isinstance(family.towers[0], StreamingTowerSpec):
        tower = family.load_streaming_tower(family.towers[0], kernels, rows, settings.max_encoder_streams)
        encode = functools.partial(_as_one_stream, tower)
    else:
        tower = family.load_tower(family.towers[0], kernels, rows)
        encode = tower.encode
    logger.info("warming up")
    if not encode(torch.zeros(1, *tower.tile_shape)).isfinite().all():
        raise StartupError(
            f"the encoder's warm-up failed: the embeddings are not finite in {family.dtype(settings)}"
        )
    if budget:
        _profile(budget, lambda: encode(torch.ones(tower.max_tiles, *tower.largest_shape)))
    return tower


def _as_one_stream(tower: StreamingTower, tiles: Tensor) -> Tensor:
    return tower.encode(tiles, [TowerStreamState(0)] * len(tiles))


def _profile(budget: GpuMemoryBudget, encode_largest: Callable[[], object]) -> None:
    """torch keeps the memory of this peak, so a neighbour cannot take it later."""
    budget.reset_peak()
    try:
        encode_largest()
    except torch.OutOfMemoryError:
        logger.warning("the largest inputs will fail: they need more than %s", format_size(budget.limit))
    else:
        logger.info("the largest batch takes %s of %s", format_size(budget.peak), format_size(budget.limit))
