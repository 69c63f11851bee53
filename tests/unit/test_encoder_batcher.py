"""Batching, overtaking, preemption and failures, on a tower that doubles numbers and on real tiny towers."""

import asyncio
import functools
from contextlib import contextmanager

import pytest
import torch

from support.fake_towers import DoublingTower, PausableTower, pixel_values, to_list
from support.gpu_models import SAVERS
from triptych.core.errors import InternalError, InvalidRequest
from triptych.core.settings import Settings
from triptych.core.shared_cores import SharedCores
from triptych.core.watchdog import Watchdog
from triptych.encoder.batcher import Batcher
from triptych.kernels.raw import from_torch, to_torch
from triptych.models.layers.forward_batch import Workspace
from triptych.models.registry import open_family
from triptych.models.towers import transformer
from triptych.models.towers.interface import run_to_completion


class CountingWatchdog(Watchdog):
    num_steps = 0

    @contextmanager
    def step(self):
        self.num_steps += 1
        with super().step():
            yield


@pytest.fixture
def watchdog():
    return CountingWatchdog(60)


@pytest.fixture
def batcher(watchdog):
    return Batcher(watchdog, SharedCores(None))


def submit(batcher, tower, *numbers, finish_time=1):
    async def encode():
        return to_list(await batcher.encode(tower, pixel_values(*numbers), finish_time))

    return asyncio.create_task(encode())


async def test_items_of_equal_finish_time_keep_their_order_and_share_batches(batcher):
    tower = DoublingTower()
    items = [[1], [2, 3, 4], [5], [6]]
    results = await asyncio.gather(*(submit(batcher, tower, *item) for item in items))
    assert results == [[2], [4, 6, 8], [10], [12]]
    assert tower.batches == [[1, 2, 3], [4, 5, 6]]
    assert batcher.counters() == {"encoded_sequences": 6, "batches": 2}


async def test_a_batch_holds_only_the_items_of_one_tower(batcher):
    first = DoublingTower()
    second = DoublingTower()
    await asyncio.gather(submit(batcher, first, 1), submit(batcher, second, 2), submit(batcher, second, 3))
    assert first.batches == [[1]]
    assert second.batches == [[2, 3]]


async def test_items_run_in_order_of_finish_time(batcher):
    tower = DoublingTower()
    items = [[9] * 8, [2, 3], [1]]
    await asyncio.gather(*(submit(batcher, tower, *item, finish_time=len(item)) for item in items))
    assert tower.batches == [[1, 2, 3], [9, 9, 9], [9, 9, 9], [9, 9]]


async def test_a_batch_is_suspended_only_for_one_of_at_most_half_its_size(batcher):
    doubling_tower = DoublingTower()
    doubling_tower.max_num_seqs = 8
    tower = PausableTower(doubling_tower, pause_at=[1, 2, 3])
    tasks = []
    for size, finish_time in [(8, 4), (4, 3), (2, 2), (2, 1)]:
        tasks.append(submit(batcher, tower, *[finish_time] * size, finish_time=finish_time))
        if len(tasks) > 1:
            await tower.resume()
        if len(tasks) < 4:
            await tower.wait_until_paused()
    assert await asyncio.gather(*tasks) == [[8] * 8, [6] * 4, [4] * 2, [2] * 2]
    # The last item waits for the batch of its own size, and then suspends the larger ones.
    assert tower.layers == [0, 1, 2, 2, 2, 3, 3, 3, 1, 1, 0, 0]


async def test_a_batch_that_suspends_another_is_not_filled_past_half_its_size(batcher):
    doubling_tower = DoublingTower()
    tower = PausableTower(doubling_tower, pause_at=[1])
    large = submit(batcher, tower, 9, 9, 9)
    await tower.wait_until_paused()
    small = [submit(batcher, tower, number, finish_time=0) for number in (1, 2)]
    await tower.resume()
    await asyncio.gather(large, *small)
    assert doubling_tower.batches == [[9, 9, 9], [1], [2]]


async def test_a_batch_goes_on_while_one_of_its_items_is_wanted(batcher):
    tower = PausableTower(DoublingTower(), pause_at=[1])
    cancelled = submit(batcher, tower, 1)
    wanted = submit(batcher, tower, 2)
    await tower.wait_until_paused()
    cancelled.cancel()
    await tower.resume()
    assert await wanted == [4]
    assert tower.layers == [0, 0, 0]


async def test_a_suspended_batch_is_dropped_when_it_is_cancelled(batcher):
    tower = PausableTower(DoublingTower(), pause_at=[1, 2])
    large = submit(batcher, tower, 9, 9, 9, 9)
    await tower.wait_until_paused()
    small = submit(batcher, tower, 1, finish_time=0)
    await tower.resume()
    await tower.wait_until_paused()
    large.cancel()
    await tower.resume()
    assert await small == [2]
    assert await submit(batcher, tower, 2) == [4]
    assert tower.layers == [0, 1, 1, 1, 2, 2, 2]


async def test_an_item_that_fails_beside_a_suspended_batch_is_retried_alone_before_it_is_blamed(batcher):
    doubling_tower = DoublingTower()
    tower = PausableTower(doubling_tower, pause_at=[1])
    large = submit(batcher, tower, 9, 9, 9, 9)
    await tower.wait_until_paused()
    bad = submit(batcher, tower, -1, finish_time=0)
    await tower.resume()
    assert await large == [18] * 4
    with pytest.raises(InternalError, match="a negative number"):
        await bad
    assert doubling_tower.batches == [[9, 9, 9], [-1], [-1], [9]]
    assert tower.layers[:7] == [0, 1, 1, 1, 0, 0, 2]


async def test_an_undisturbed_batch_is_one_call_to_the_tower_thread(batcher, monkeypatch):
    calls = []
    run_layers = batcher._run_layers

    def counting(batch):
        calls.append(batch)
        return run_layers(batch)

    monkeypatch.setattr(batcher, "_run_layers", counting)
    tower = PausableTower(DoublingTower(), pause_at=[1])
    first = submit(batcher, tower, 1)
    await tower.wait_until_paused()
    second = submit(batcher, tower, 2)
    await tower.resume()
    await asyncio.gather(first, second)
    assert len(calls) == 2


# For each family, the shapes of a large item and of one that overtakes it.
SHAPES = {
    "idefics3": [(4, 3, 32, 32), (1, 3, 32, 32)],
    "whisper": [(4, 80, 80), (1, 80, 80)],
    "qwen2_5": [(1, 3, 140, 168), (1, 3, 56, 84)],
    "aria": [(1, 4, 980, 980), (1, 4, 490, 490)],
}


@pytest.fixture(scope="module")
def load_tower(tmp_path_factory, cpu_kernels):
    @functools.cache
    def load(name):
        folder = SAVERS[name](tmp_path_factory.mktemp(name))
        family = open_family(Settings(str(folder)))
        return family.load_tower(family.towers[0], cpu_kernels, 2048)

    return load


def random_inputs(tower, shape):
    [name] = tower.input_specs
    return {name: torch.randn(shape)}


def encode_alone(tower, inputs):
    [embeddings] = run_to_completion(tower.encode([inputs]))
    return embeddings


def submit_inputs(batcher, tower, inputs, finish_time=1):
    async def encode():
        raw_inputs = {name: from_torch(tensor) for name, tensor in inputs.items()}
        return to_torch(await batcher.encode(tower, raw_inputs, finish_time))

    return asyncio.create_task(encode())


@pytest.mark.parametrize("name", SHAPES)
async def test_a_small_item_preempts_a_large_one_and_both_keep_their_bits(batcher, load_tower, name):
    real_tower = load_tower(name)
    large_inputs, small_inputs = (random_inputs(real_tower, shape) for shape in SHAPES[name])
    tower = PausableTower(real_tower, pause_at=[1])
    large = submit_inputs(batcher, tower, large_inputs)
    await tower.wait_until_paused()
    small = submit_inputs(batcher, tower, small_inputs, finish_time=0)
    await tower.resume()
    finished = []
    for task in (large, small):
        task.add_done_callback(finished.append)
    await asyncio.gather(large, small)
    assert finished == [small, large]
    assert tower.layers[:2] == [0, 1]
    assert torch.equal(large.result(), encode_alone(real_tower, large_inputs))
    assert torch.equal(small.result(), encode_alone(real_tower, small_inputs))


@pytest.mark.parametrize("name", ["idefics3", "whisper", "qwen2_5", "deepseek"])
def test_passes_that_alternate_at_every_yield_keep_their_bits_beside_one_of_nans(
    load_tower, monkeypatch, name
):
    monkeypatch.setattr(transformer, "CPU_CHUNK_TOKENS", 50)
    tower = load_tower(name)
    [spec] = tower.input_specs.values()
    large_shape, small_shape = SHAPES.get(name) or [(1, *spec.max_shape), (1, *spec.min_shape)]
    items = [random_inputs(tower, shape) for shape in (large_shape, large_shape, small_shape)]
    [first_tensor] = items[0].values()
    first_tensor.fill_(torch.nan)
    passes = {index: tower.encode([item]) for index, item in enumerate(items)}
    results = {}
    while len(results) < len(items):
        for index in sorted(passes.keys() - results.keys()):
            try:
                next(passes[index])
            except StopIteration as stop:
                [results[index]] = stop.value
    for index in (1, 2):
        assert torch.equal(results[index], encode_alone(tower, items[index]))


def test_a_pass_borrows_the_workspace_of_a_suspended_one_and_the_last_pass_frees_it(load_tower, monkeypatch):
    sizes = []

    def make_workspace(max_tokens, allocate):
        sizes.append(max_tokens)
        return Workspace(max_tokens, allocate)

    monkeypatch.setattr(transformer, "Workspace", make_workspace)
    tower = load_tower("qwen2_5")
    large_inputs, small_inputs = (random_inputs(tower, shape) for shape in SHAPES["qwen2_5"])
    suspended = tower.encode([large_inputs])
    next(suspended)
    encode_alone(tower, small_inputs)
    assert sizes == [120]
    suspended.close()
    encode_alone(tower, small_inputs)
    assert sizes == [120, 24]


@pytest.mark.parametrize("name", ["qwen2_5", "aria"])
@pytest.mark.parametrize("chunk_tokens", [7, 50])
def test_a_pass_in_chunks_yields_within_its_layers_and_keeps_its_bits(
    load_tower, monkeypatch, name, chunk_tokens
):
    tower = load_tower(name)
    inputs = random_inputs(tower, {"qwen2_5": (1, 3, 140, 168), "aria": (1, 4, 490, 490)}[name])
    monkeypatch.setattr(transformer, "CPU_CHUNK_TOKENS", 10**6)
    whole = encode_alone(tower, inputs)
    num_layers = len(list(tower.encode([inputs])))
    monkeypatch.setattr(transformer, "CPU_CHUNK_TOKENS", chunk_tokens)
    assert torch.equal(encode_alone(tower, inputs), whole)
    assert len(list(tower.encode([inputs]))) >= num_layers * tower.seq_len(inputs) / chunk_tokens


async def test_each_layer_is_a_step_of_the_watchdog(batcher, watchdog, load_tower):
    tower = load_tower("qwen2_5")
    await submit_inputs(batcher, tower, random_inputs(tower, (1, 3, 56, 56)))
    # Three layers, and the merger.
    assert watchdog.num_steps == 4


async def test_a_cancelled_pass_stops_after_its_current_layer(batcher, load_tower):
    real_tower = load_tower("qwen2_5")
    inputs = random_inputs(real_tower, (1, 3, 56, 56))
    tower = PausableTower(real_tower, pause_at=[1])
    cancelled = submit_inputs(batcher, tower, inputs)
    later = submit_inputs(batcher, tower, inputs)
    await tower.wait_until_paused()
    cancelled.cancel()
    await tower.resume()
    assert torch.equal(await later, encode_alone(real_tower, inputs))
    assert tower.layers == [0, 1, 1, 1]
    assert batcher.counters()["encoded_sequences"] == 1


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [
        ("idefics3", (1, 3, 32, 64), "takes inputs of"),
        ("qwen2_5", (1, 3, 56, 42), "takes inputs of"),
        ("qwen2_5", (1, 1, 56, 56), "takes inputs of"),
        ("qwen2_5", (3, 56, 56), "takes inputs of"),
        ("aria", (1, 4, 490, 980), "1225 or 4900 patches, not 2450"),
    ],
)
async def test_a_shape_that_the_tower_cannot_encode_is_refused(batcher, load_tower, name, shape, problem):
    tower = load_tower(name)
    with pytest.raises(InvalidRequest, match=problem):
        await submit_inputs(batcher, tower, random_inputs(tower, shape))
