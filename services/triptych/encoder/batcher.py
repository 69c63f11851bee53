"""Queues the items that missed the cache, and runs them through their towers in batches on one thread.

- Batching. A batch takes sequences (image crops, or pieces of audio) from the front of the queue, so it may
  hold several requests' items, and a large item may be spread over several batches.
- Order. The queue is sorted by virtual finish time (`core/fair_queue.py`), so requests take turns and a
  small item overtakes a large one, which does not starve.
- Preemption. A batch can stop wherever its tower's pass yields. It is dropped there if all its items were
  cancelled, and suspended for an item of at most half its size that has overtaken them. So the unfinished
  batches together hold less than twice the memory of the largest. Neither changes a bit of any result.
- Failures. The items of a batch that fails are retried one at a time, so that only the faulty one fails.
  Embeddings that are not finite fail their item too, so no cache or decoder gets them.

The queue belongs to the event loop. The tower thread reads only its batch and `_should_reschedule`.
"""

import asyncio
import bisect
import logging
import math
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor

from triptych.core.errors import InternalError
from triptych.core.raw_tensor import RawTensor
from triptych.core.shared_cores import SharedCores
from triptych.core.watchdog import Watchdog
from triptych.kernels.raw import from_torch, is_finite, to_torch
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
    finish_time: float
    """The virtual finish time by which the queue is sorted."""
    result: asyncio.Future[RawTensor]
    on_start: Callable[[], None] | None
    """Called whenever a batch with the item starts or resumes."""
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
        # Tells the tower thread to return to the event loop where its pass next yields.
        self._should_reschedule = threading.Event()
        self._num_encoded_seqs = 0
        self._num_finished_batches = 0

    async def encode(
        self,
        tower: Tower | StreamingTower,
        raw_inputs: Mapping[str, RawTensor],
        finish_time: float,
        stream: TowerStreamState | None = None,
        on_start: Callable[[], None] | None = None,
    ) -> RawTensor:
        """Returns an item's [num_tokens, width] embeddings. Cancelling the call drops the item's work."""
        inputs = {name: to_torch(tensor) for name, tensor in raw_inputs.items()}
        return await self.encode_tensors(tower, inputs, finish_time, stream, on_start)

    async def encode_tensors(
        self,
        tower: Tower | StreamingTower,
        inputs: TowerInputs,
        finish_time: float,
        stream: TowerStreamState | None = None,
        on_start: Callable[[], None] | None = None,
    ) -> RawTensor:
        """Like `encode`, for inputs that were made in this process."""
        tower.check_inputs(inputs)
        item = _QueuedItem(
            tower=tower,
            inputs=inputs,
            stream=stream,
            seq_len=tower.seq_len(inputs),
            finish_time=finish_time,
            result=asyncio.get_running_loop().create_future(),
            on_start=on_start,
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
        """Adds an item to the queue, and interrupts the running batch if the item is now the first."""
        self._remove_done_items()
        bisect.insort(self._queue, item, key=attrgetter("finish_time"))
        if self._queue[0] is item:
            self._should_reschedule.set()

    def _remove_done_items(self) -> None:
        """Removes the items that have finished, failed or been cancelled from the queue."""
        self._queue = [item for item in self._queue if not item.result.done()]

    async def _run_until_idle(self) -> None:
        """Schedules and runs batches until the queue is empty."""
        loop = asyncio.get_running_loop()
        with self._shared_cores.encoding():
            while batch := self._schedule():
                for item in batch.items:
                    if item.on_start:
                        item.on_start()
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
        if not self._batches:
            self._batches.append(self._make_batch(max_tokens=math.inf))
            return self._batches[-1]
        # Starting a batch for the first item would suspend all the unfinished ones.
        max_tokens = self._batches[-1].num_tokens // 2
        if first_item.num_remaining_tokens <= max_tokens and not first_item.must_run_alone:
            self._batches.append(self._make_batch(max_tokens))
        return self._batches[-1]

    def _make_batch(self, max_tokens: float) -> _Batch:
        """Fills a batch with the next sequences of the items at the front of the queue."""
        first_item = self._queue[0]
        num_free_seqs = first_item.tower.max_num_seqs
        num_free_tokens = min(max_tokens, first_item.tower.max_num_tokens)
        inputs_by_item = {}
        for item in self._queue:
            if item is not first_item and not self._can_share_batch(first_item, item):
                break
            inputs = slice_seqs(item.inputs, start=item.num_encoded_seqs, count=num_free_seqs)
            num_free_seqs -= count_seqs(inputs)
            num_free_tokens -= count_seqs(inputs) * item.seq_len
            if num_free_tokens < 0:
                break
            inputs_by_item[item] = inputs
            if num_free_seqs == 0:
                break
        return _Batch(inputs_by_item)

    def _can_share_batch(self, first_item: _QueuedItem, item: _QueuedItem) -> bool:
        """Whether `item` may join the new batch that begins with `first_item`."""
        is_suspended = any(item in batch.items for batch in self._batches)
        must_run_alone = first_item.must_run_alone or item.must_run_alone
        return item.tower is first_item.tower and not is_suspended and not must_run_alone

    def _run_layers(self, batch: _Batch) -> dict[_QueuedItem, Tensor] | None:
        """Runs a batch on the tower thread. Returns None if it stopped early.

        Otherwise it returns the embeddings by item, without those that have a NaN or an infinity.
        """
        while True:
            with self._watchdog.step():
                try:
                    next(batch.tower_pass)
                except StopIteration as stop:
                    outputs = zip(batch.items, stop.value, strict=True)
                    return {item: output.cpu() for item, output in outputs if is_finite(output)}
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
            if item.result.done():
                continue
            if item not in outputs:
                message = "the tower's embeddings of this input are not finite; a wider --dtype may help"
                item.result.set_exception(InternalError(message))
                continue
            item.outputs.append(outputs[item])
            if item.num_encoded_seqs == count_seqs(item.inputs):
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
