"""Feeds the tower batches of tiles, across requests and in order of arrival."""

import asyncio
import logging
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from triptych.core.errors import InternalError, invalid
from triptych.core.raw_tensor import RawTensor
from triptych.core.shared_cores import SharedCores
from triptych.core.watchdog import Watchdog
from triptych.kernels.raw import from_torch, to_torch
from triptych.kernels.transfer import check_device_health
from triptych.models.towers.interface import StreamingTower, Tower, TowerStreamState

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    tiles: Tensor
    stream: TowerStreamState | None
    result: asyncio.Future[RawTensor]
    outputs: list[Tensor] = field(default_factory=list)


_Batch = list[tuple[_Job, Tensor]]


class Batcher:
    def __init__(self, tower: Tower | StreamingTower, watchdog: Watchdog, cores: SharedCores) -> None:
        self._tower, self._watchdog, self._cores = tower, watchdog, cores
        self._thread = ThreadPoolExecutor(1, "tower")
        self._jobs: deque[_Job] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._tiles = self._batches = 0

    async def encode(self, tiles: RawTensor, stream: TowerStreamState | None = None) -> RawTensor:
        """[tiles, ...] -> [rows, width]. Cancelling it drops the tiles that have not been started."""
        shape, expected = tiles.shape[1:], self._tower.tile_shape
        takes_any_size = self._tower.largest_shape != expected
        if shape != expected and not (takes_any_size and shape[:-2] == expected[:-2]):
            raise invalid(
                "input", f"the tower takes tiles of {self._tower.tile_shape}, not {tiles.shape[1:]}"
            )
        job = _Job(to_torch(tiles), stream, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.result

    def counters(self) -> dict[str, int]:
        return {"encoded_sequences": self._tiles, "batches": self._batches}

    async def _work(self) -> None:
        with self._cores.encoding():
            while batch := self._next_batch():
                await self._run(batch)

    def _next_batch(self) -> _Batch:
        self._jobs = deque(job for job in self._jobs if not job.result.done())
        return [(job, tile) for job in self._jobs for tile in job.tiles[len(job.outputs) :]][
            : self._tower.max_tiles
        ]

    async def _run(self, batch: _Batch) -> None:
        try:
            outputs = await asyncio.get_running_loop().run_in_executor(self._thread, self._encode, batch)
        except Exception as error:
            try:
                check_device_health()
            except RuntimeError as fault:
                self._watchdog.die(f"the GPU has failed: {fault}")
            # Its frames hold the batch's buffers, which a retry may need the room of.
            traceback.clear_frames(error.__traceback__)
            await self._find_culprit(batch, error)
            return
        self._tiles, self._batches = self._tiles + len(batch), self._batches + 1
        for (job, _), output in zip(batch, outputs, strict=True):
            job.outputs.append(output)
            if len(job.outputs) == len(job.tiles) and not job.result.done():
                job.result.set_result(from_torch(torch.cat(job.outputs)))

    def _encode(self, batch: _Batch) -> Tensor:
        with self._watchdog.step():
            tiles = torch.stack([tile for _, tile in batch])
            if streams := [job.stream for job, _ in batch if job.stream]:
                return cast(StreamingTower, self._tower).encode(tiles, streams).cpu()
            return cast(Tower, self._tower).encode(tiles).cpu()

    async def _find_culprit(self, batch: _Batch, error: Exception) -> None:
        jobs = list(dict.fromkeys(job for job, _ in batch))
        if len(jobs) > 1:
            for job in jobs:
                await self._run([entry for entry in batch if entry[0] is job])
        elif not jobs[0].result.done():
            logger.error("a request failed in the tower", exc_info=error)
            jobs[0].result.set_exception(InternalError(f"the tower failed on this input: {error!r}"))
