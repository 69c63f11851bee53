"""The embedding cache and the batcher, around a tower whose output can be worked out by hand."""

import asyncio
import threading

import pytest
import torch

from triptych.core.errors import InternalError, InvalidRequest
from triptych.core.shared_cores import SharedCores
from triptych.core.watchdog import Watchdog
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import MAX_INPUTS, EncoderCache
from triptych.kernels.raw import from_torch, to_torch


class DoublingTower:
    tile_shape, largest_shape, max_tiles = (1,), (1,), 3

    def __init__(self):
        self.batches = []
        self.open = threading.Event()
        self.open.set()

    def encode(self, tiles):
        self.batches.append(tiles.flatten().tolist())
        self.open.wait(30)
        if (tiles < 0).any():
            raise RuntimeError("a negative tile")
        return 2 * tiles[:, None]


class Encoder:
    def __init__(self, cache_bytes=1000, step_timeout=30):
        self.tower, self.watchdog, self.fetched = DoublingTower(), Watchdog(step_timeout), []
        self.cache = EncoderCache(cache_bytes, Batcher(self.tower, self.watchdog, SharedCores(None)).encode)

    def start(self, *tiles, fetch=None):
        async def fetch_input():
            self.fetched.append(tiles)
            return from_torch(torch.tensor(tiles, dtype=torch.float32)[:, None])

        async def encode():
            embeddings, hit = await self.cache.get_or_compute(str(tiles), fetch or fetch_input)
            return to_torch(embeddings).flatten().tolist(), hit

        return asyncio.create_task(encode())


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def test_equal_requests_in_flight_are_computed_once_and_then_cached():
    encoder = Encoder()
    assert await asyncio.gather(*(encoder.start(1, 2) for _ in range(8))) == [([2, 4], False)] * 8
    assert await encoder.start(1, 2) == ([2, 4], True)
    assert (encoder.fetched, encoder.tower.batches) == ([(1, 2)], [[1, 2]])


async def test_tiles_of_different_requests_share_batches():
    encoder = Encoder()
    results = await asyncio.gather(encoder.start(1), encoder.start(2, 3, 4, 5), encoder.start(6))
    assert [values for values, _ in results] == [[2], [4, 6, 8, 10], [12]]
    assert encoder.tower.batches == [[1, 2, 3], [4, 5, 6]]


async def test_the_least_recently_used_goes_when_the_bytes_are_spent():
    encoder = Encoder(cache_bytes=8)
    hits = [(await encoder.start(*tiles))[1] for tiles in [[1], [2], [1], [3], [4, 5, 6], [1], [2]]]
    assert hits == [False, False, True, False, False, True, False]
    assert encoder.cache.counters()["cache_bytes"] == 8


async def test_when_the_caller_that_was_asked_leaves_the_next_is_asked():
    encoder = Encoder()
    leaver, stayer = encoder.start(1, fetch=asyncio.Event().wait), encoder.start(1)
    await asyncio.sleep(0)
    leaver.cancel()
    assert await stayer == ([2], False)


@pytest.mark.parametrize(("stayers", "batches"), [(0, [[1, 2, 3], [9]]), (1, [[1, 2, 3], [4, 9]])])
async def test_work_stops_only_when_its_last_caller_leaves(stayers, batches):
    encoder = Encoder()
    encoder.tower.open.clear()
    leaver, *others = (encoder.start(1, 2, 3, 4) for _ in range(1 + stayers))
    await until(lambda: encoder.tower.batches)
    leaver.cancel()
    last = encoder.start(9)
    await asyncio.sleep(0.01)
    encoder.tower.open.set()
    await asyncio.gather(last, *others)
    assert encoder.tower.batches == batches


async def test_a_failure_in_a_batch_ends_only_its_own_request_and_is_not_cached():
    encoder = Encoder()
    first, bad, last = await asyncio.gather(*map(encoder.start, [1, -1, 3]), return_exceptions=True)
    assert (first, type(bad), last) == (([2], False), InternalError, ([6], False))
    assert encoder.cache.counters().items() >= {"cache_bytes": 8, "misses": 3, "items_in_flight": 0}.items()


async def test_a_misshapen_input_never_joins_a_batch():
    async def fetch():
        return from_torch(torch.ones(1, 5))

    encoder = Encoder()
    for _ in range(MAX_INPUTS + 1):
        with pytest.raises(InvalidRequest, match="takes tiles of"):
            await encoder.start(1, fetch=fetch)
    assert not encoder.tower.batches


async def test_a_stuck_tower_is_unhealthy_and_gathers_only_a_few_inputs():
    encoder = Encoder(step_timeout=0.02)
    encoder.tower.open.clear()
    tasks = [encoder.start(tile) for tile in range(30)]
    await until(lambda: not encoder.watchdog.healthy)
    assert len(encoder.fetched) == MAX_INPUTS
    encoder.tower.open.set()
    await asyncio.gather(*tasks)
    assert encoder.watchdog.healthy
