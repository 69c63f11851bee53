"""The encoder cache, in front of the real batcher and a tower that doubles numbers."""

import asyncio
import functools
import math

import pytest
import torch

from support.fake_towers import DoublingTower, PausableTower, pixel_values, to_list
from triptych.core.errors import InternalError, InvalidRequest
from triptych.core.request_ids import request_id
from triptych.core.shared_cores import SharedCores
from triptych.core.watchdog import Watchdog
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.disk_cache import DiskCache
from triptych.encoder.input_budget import InputBudget
from triptych.kernels.raw import from_torch


class Encoder:
    def __init__(self, cache_bytes=1000, step_timeout=60, pause_at=(), disk_cache=None):
        doubling_tower = DoublingTower()
        self.batches = doubling_tower.batches
        self.tower = PausableTower(doubling_tower, pause_at)
        self.watchdog = Watchdog(step_timeout)
        self.batcher = Batcher(self.watchdog, SharedCores(None))
        self.cache = EncoderCache(cache_bytes, InputBudget(64), disk_cache)
        self.fetched = []

    def request(self, *numbers, fetch_inputs=None, owner=None):
        """Starts to get an item, for the request `owner` or else for one of its own."""

        async def fetch_numbers():
            self.fetched.append(numbers)
            return pixel_values(*numbers)

        async def get():
            request_id.set(owner or str(numbers))
            encode = functools.partial(self.batcher.encode, self.tower)
            embeddings, hit = await self.cache.get_or_compute(
                str(numbers), 4 * len(numbers), fetch_inputs or fetch_numbers, encode
            )
            return to_list(embeddings), hit

        return asyncio.create_task(get())


async def test_concurrent_requests_for_one_item_are_encoded_once_and_then_cached():
    encoder = Encoder()
    results = await asyncio.gather(*(encoder.request(1, 2) for _ in range(8)))
    assert results == [([2, 4], False)] * 8
    assert await encoder.request(1, 2) == ([2, 4], True)
    assert encoder.fetched == [(1, 2)]
    assert encoder.batches == [[1, 2]]


async def test_the_least_recently_used_item_is_evicted():
    encoder = Encoder(cache_bytes=8)
    hits = []
    for numbers in [[1], [2], [1], [3], [4, 5, 6], [1], [2]]:
        _, hit = await encoder.request(*numbers)
        hits.append(hit)
    assert hits == [False, False, True, False, False, True, False]
    assert encoder.cache.counters()["cache_bytes"] == 8


async def test_a_disk_hit_needs_no_inputs_and_is_then_in_memory(tmp_path):
    disk_cache = DiskCache(str(tmp_path), 10**6)
    await Encoder(disk_cache=disk_cache).request(1)
    await disk_cache.flush()
    restarted = Encoder(disk_cache=disk_cache)
    for _ in range(2):
        assert await restarted.request(1) == ([2], True)
    assert not restarted.fetched
    assert restarted.cache.counters().items() >= {"disk_hits": 1, "cache_hits": 1, "misses": 0}.items()


async def test_if_the_request_that_was_asked_for_inputs_is_cancelled_the_next_is_asked():
    encoder = Encoder()
    cancelled = encoder.request(1, fetch_inputs=asyncio.Event().wait)
    waiting = encoder.request(1)
    await asyncio.sleep(0)
    cancelled.cancel()
    assert await waiting == ([2], False)


@pytest.mark.parametrize(
    ("num_other_requests", "batches"), [(0, [[1, 2, 3], [8, 9]]), (1, [[1, 2, 3], [8, 9, 4]])]
)
async def test_encoding_stops_only_when_its_last_request_is_cancelled(num_other_requests, batches):
    encoder = Encoder(pause_at=[1])
    cancelled = encoder.request(1, 2, 3, 4)
    others = [encoder.request(1, 2, 3, 4) for _ in range(num_other_requests)]
    await encoder.tower.wait_until_paused()
    cancelled.cancel()
    later = encoder.request(8, 9)
    await encoder.tower.resume()
    await asyncio.gather(later, *others)
    assert encoder.batches == batches


async def test_a_failure_in_a_batch_ends_only_its_own_request_and_is_not_cached():
    encoder = Encoder()
    first, bad, last = await asyncio.gather(*map(encoder.request, [1, -1, 3]), return_exceptions=True)
    assert first == ([2], False)
    assert type(bad) is InternalError
    assert last == ([6], False)
    assert encoder.cache.counters().items() >= {"cache_bytes": 8, "misses": 3, "items_in_flight": 0}.items()


async def test_a_misshapen_input_never_joins_a_batch_and_frees_its_room():
    async def fetch_inputs():
        return {"pixel_values": from_torch(torch.ones(1, 5))}

    encoder = Encoder()
    for _ in range(20):
        with pytest.raises(InvalidRequest, match="takes inputs of"):
            await encoder.request(1, fetch_inputs=fetch_inputs)
    assert not encoder.batches


async def test_a_stuck_tower_is_unhealthy_and_only_a_few_inputs_are_fetched():
    encoder = Encoder(step_timeout=0.02, pause_at=[1])
    requests = [encoder.request(number) for number in range(30)]
    await encoder.tower.wait_until_paused()
    await asyncio.sleep(0.03)
    assert not encoder.watchdog.is_healthy
    # Fifteen items fit the budget while each takes at most half of what is free, and one goes beyond it.
    assert len(encoder.fetched) == 16
    await encoder.tower.resume()
    await asyncio.gather(*requests)
    assert encoder.watchdog.is_healthy


@pytest.mark.parametrize("number", [math.nan, math.inf])
async def test_embeddings_that_are_not_finite_fail_only_their_item_and_reach_no_cache(number, tmp_path):
    disk_cache = DiskCache(str(tmp_path), 10**6)
    encoder = Encoder(disk_cache=disk_cache)
    good, bad = await asyncio.gather(encoder.request(1), encoder.request(2, number), return_exceptions=True)
    assert good == ([2], False)
    assert type(bad) is InternalError
    assert "not finite" in bad.message
    await disk_cache.flush()
    assert encoder.cache.counters()["cache_bytes"] == 4
    assert len(list(tmp_path.iterdir())) == 1


async def test_stored_embeddings_that_are_not_finite_are_encoded_again(tmp_path):
    disk_cache = DiskCache(str(tmp_path), 10**6)
    disk_cache.put("(1,)", from_torch(torch.tensor([[math.nan]])))
    await disk_cache.flush()
    assert await Encoder(disk_cache=disk_cache).request(1) == ([2], False)


async def test_a_request_with_many_items_takes_turns_with_a_later_one():
    encoder = Encoder(pause_at=[1])
    many = [encoder.request(number, number, number, owner="many") for number in range(1, 21)]
    await encoder.tower.wait_until_paused()
    later = encoder.request(99, 99, 99)
    await encoder.tower.resume()
    await asyncio.gather(later, *many)
    assert [batch[0] for batch in encoder.batches] == [1, 99, *range(2, 21)]


async def test_a_small_item_passes_many_requests_whose_items_are_larger_than_the_budget():
    encoder = Encoder(pause_at=[1])
    large = [encoder.request(*[number] * 30) for number in range(1, 11)]
    await encoder.tower.wait_until_paused()
    small = encoder.request(99)
    await encoder.tower.resume()
    await asyncio.gather(small, *large)
    assert encoder.batches[1] == [99]
    assert [numbers[0] for numbers in encoder.fetched] == [1, 99, *range(2, 11)]
