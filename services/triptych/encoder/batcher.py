"""Queues the items that missed the cache, and runs them through their towers in batches on one thread.

- Batching. A batch takes sequences (crops, windows or audio steps) from the front of the queue, so it may
  hold several requests' items, and a large item may be spread over several batches.
- Order. The queue is first come, first served, except that a new item overtakes much larger ones. The items
  that overtake one item have at most as many tokens in all as it has, so a large item never starves.
- Preemption. A batch can stop after any layer. It is dropped there if all its items were cancelled, and
  suspended if an item has overtaken them. Neither changes a bit of any result.
- Failures. The items of a batch that fails are retried one at a time, so that only the faulty one fails.

The queue belongs to the event loop. The tower thread reads only its batch and `_should_reschedule`.
"""

import asyncio
import logging
import threading
import traceback
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from triptych.core.errors import InternalError
from triptych.core.raw_tensor import RawTensor
from triptych.core.shared_cores import SharedCores
from triptych.core.watchdog import Watchdog
from triptych.kernels.raw import from_torch, to_torch
from triptych.kernels.transfer import check_device_health
from triptych.models.towers.interface import (
    StreamingTower,
    Tower,
    TowerInputs,
    TowerPass,
    TowerStreamState,
    count_seqs,
    slice_seqs,
)

logger = logging.getLogger(__name__)

OVERTAKE_RATIO = 4
"""An item overtakes another only if that one has at least this many times its tokens left to encode."""
MAX_SUSPENDED_BATCHES = 1
"""The most batches that keep their hidden states in memory while another batch runs."""
_MIN_TOKENS_TO_SYNCHRONIZE = 8192
"""A batch of this many tokens waits for a GPU after each layer, or all its layers would be queued at once.

A smaller batch is over soon, and waiting would only leave the GPU idle between its layers.
"""


@dataclass(eq=False)
class _QueuedItem:
    """An item from its arrival until its last sequence is encoded. Its tokens are patches or frames."""

    tower: Tower | StreamingTower
    inputs: TowerInputs
    stream: TowerStreamState | None
    """The stream that the item continues, if its tower is a streaming one."""
    seq_len: int
    overtake_budget: int
    """The number of tokens that may still be queued ahead of this item by items that arrive after it."""
    result: asyncio.Future[RawTensor]
    num_encoded_seqs: int = 0
    outputs: list[Tensor] = field(default_factory=list)
    """The embeddings so far: a [num_tokens, width] tensor from each finished batch that the item was in."""
    must_run_alone: bool = False
    """Set after a failure that may have been another item's fault."""

    @property
    def num_remaining_tokens(self) -> int:
        return (count_seqs(self.inputs) - self.num_encoded_seqs) * self.seq_len


class _Batch:
    """Sequences of one or more items, and the tower's pass over them."""

    def __init__(self, inputs_by_item: Mapping[_QueuedItem, TowerInputs]) -> None:
        self.items = list(inputs_by_item)
        # For each item, those of its sequences that are in this batch.
        self.inputs = list(inputs_by_item.values())
        self.num_tokens = sum(count_seqs(inputs) * item.seq_len for item, inputs in inputs_by_item.items())
        self.tower_pass = _tower_pass(self.items, self.inputs)


class Batcher:
    """Schedules the items of all requests on the model's towers. The module's docstring has the policy."""

    def __init__(self, watchdog: Watchdog, shared_cores: SharedCores) -> None:
        self._watchdog = watchdog
        self._shared_cores = shared_cores
        self._tower_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="tower")
        self._run_task: asyncio.Task[None] | None = None
        self._queue: list[_QueuedItem] = []
        # The unfinished batches, oldest first: the suspended ones, then the running one.
        self._batches: list[_Batch] = []
        # Tells the tower thread to return to the event loop after its current layer.
        self._should_reschedule = threading.Event()
        self._num_encoded_seqs = 0
        self._num_finished_batches = 0

    async def encode(
        self,
        tower: Tower | StreamingTower,
        raw_inputs: Mapping[str, RawTensor],
        stream: TowerStreamState | None = None,
    ) -> RawTensor:
        """Returns an item's [num_tokens, width] embeddings. Cancelling the call drops the item's work."""
        inputs = {name: to_torch(tensor) for name, tensor in raw_inputs.items()}
        tower.check_inputs(inputs)
        seq_len = tower.seq_len(inputs)
        item = _QueuedItem(
            tower=tower,
            inputs=inputs,
            stream=stream,
            seq_len=seq_len,
            overtake_budget=count_seqs(inputs) * seq_len,
            result=asyncio.get_running_loop().create_future(),
        )
        self._enqueue(item)
        if self._run_task is None or self._run_task.done():
            self._run_task = asyncio.create_task(self._run_until_idle())
        try:
            return await item.result
        except asyncio.CancelledError:
            self._should_reschedule.set()
            raise

    def counters(self) -> dict[str, int]:
        """The batcher's status counters, which count only finished batches."""
        return {"encoded_sequences": self._num_encoded_seqs, "batches": self._num_finished_batches}

    def _enqueue(self, item: _QueuedItem) -> None:
        """Adds an item at the back of the queue, and moves it ahead of the items that it may overtake."""
        self._remove_done_items()
        num_tokens = item.num_remaining_tokens
        index = len(self._queue)
        for ahead in reversed(self._queue):
            is_much_smaller = num_tokens * OVERTAKE_RATIO <= ahead.num_remaining_tokens
            if not is_much_smaller or num_tokens > ahead.overtake_budget:
                break
            ahead.overtake_budget -= num_tokens
            index -= 1
        self._queue.insert(index, item)
        if index == 0:
            self._should_reschedule.set()

    def _remove_done_items(self) -> None:
        """Removes the items that have finished, failed or been cancelled from the queue."""
        self._queue = [item for item in self._queue if not item.result.done()]

    async def _run_until_idle(self) -> None:
        """Schedules and runs batches until the queue is empty."""
        loop = asyncio.get_running_loop()
        with self._shared_cores.encoding():
            while batch := self._schedule():
                try:
                    outputs = await loop.run_in_executor(self._tower_thread, self._run_layers, batch)
                except Exception as error:
                    self._fail_batch(batch, error)
                else:
                    if outputs is not None:
                        self._finish_batch(batch, outputs)

    def _schedule(self) -> _Batch | None:
        """Returns the batch to start or resume, or None if there is no work."""
        self._should_reschedule.clear()
        self._remove_done_items()
        for batch in list(self._batches):
            if all(item.result.done() for item in batch.items):
                batch.tower_pass.close()
                self._batches.remove(batch)
        if not self._queue:
            return None

        first_item = self._queue[0]
        for batch in self._batches:
            if first_item in batch.items:
                return batch
        # Starting a batch for the first item would suspend all the unfinished ones.
        max_suspended = 0 if first_item.must_run_alone else MAX_SUSPENDED_BATCHES
        if len(self._batches) <= max_suspended:
            self._batches.append(self._make_batch())
        return self._batches[-1]

    def _make_batch(self) -> _Batch:
        """Fills a batch with the next sequences of the items at the front of the queue."""
        first_item = self._queue[0]
        num_free_seqs = first_item.tower.max_num_seqs
        inputs_by_item = {}
        for item in self._queue:
            if item is not first_item and not self._can_share_batch(first_item, item):
                break
            inputs = slice_seqs(item.inputs, start=item.num_encoded_seqs, count=num_free_seqs)
            inputs_by_item[item] = inputs
            num_free_seqs -= count_seqs(inputs)
            if num_free_seqs == 0:
                break
        return _Batch(inputs_by_item)

    def _can_share_batch(self, first_item: _QueuedItem, item: _QueuedItem) -> bool:
        """Whether `item` may join the new batch that begins with `first_item`."""
        is_suspended = any(item in batch.items for batch in self._batches)
        must_run_alone = first_item.must_run_alone or item.must_run_alone
        return item.tower is first_item.tower and not is_suspended and not must_run_alone

    def _run_layers(self, batch: _Batch) -> dict[_QueuedItem, Tensor] | None:
        """Runs a batch on the tower thread. Returns its embeddings by item, or None if it stopped early."""
        while True:
            # The watchdog times each layer, so a long pass is not mistaken for a stuck one.
            with self._watchdog.step():
                try:
                    next(batch.tower_pass)
                except StopIteration as stop:
                    return {item: output.cpu() for item, output in zip(batch.items, stop.value, strict=True)}
                if batch.num_tokens >= _MIN_TOKENS_TO_SYNCHRONIZE:
                    # This waits until the GPU has run the layer.
                    check_device_health()
            if self._should_reschedule.is_set():
                return None

    def _finish_batch(self, batch: _Batch, outputs: Mapping[_QueuedItem, Tensor]) -> None:
        """Gives each item its embeddings from a batch, and completes the items that have no sequence left."""
        self._batches.remove(batch)
        self._num_finished_batches += 1
        for item, inputs in zip(batch.items, batch.inputs, strict=True):
            self._num_encoded_seqs += count_seqs(inputs)
            item.num_encoded_seqs += count_seqs(inputs)
            item.outputs.append(outputs[item])
            if item.num_encoded_seqs == count_seqs(item.inputs) and not item.result.done():
                item.result.set_result(from_torch(torch.cat(item.outputs)))

    def _fail_batch(self, batch: _Batch, error: Exception) -> None:
        """Fails the item of a batch that ran alone. Otherwise leaves each item to be retried alone."""
        self._batches.remove(batch)
        try:
            check_device_health()
        except RuntimeError as fault:
            self._watchdog.fail(f"the GPU has failed: {fault}")
        # The pass and the traceback hold the batch's buffers, whose memory a retry may need.
        batch.tower_pass.close()
        traceback.clear_frames(error.__traceback__)

        # A suspended batch may be at fault too, by holding memory that this one needed.
        if len(batch.items) > 1 or self._batches:
            for item in batch.items:
                item.must_run_alone = True
            return
        [item] = batch.items
        if not item.result.done():
            logger.error("a request failed in the tower", exc_info=error)
            item.result.set_exception(InternalError(f"the tower failed on this input: {error!r}"))


def _tower_pass(items: list[_QueuedItem], inputs: list[TowerInputs]) -> TowerPass:
    """Returns the pass over a batch. For a streaming tower, the first `next` runs all the layers."""
    tower = items[0].tower
    if isinstance(tower, StreamingTower):
        return tower.encode(inputs, [item.stream for item in items if item.stream])
    return (yield from tower.encode(inputs))
