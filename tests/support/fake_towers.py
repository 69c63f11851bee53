"""Towers whose output can be worked out by hand, and a wrapper that lets a test pause any tower."""

import asyncio
import threading

import torch

from triptych.kernels.raw import from_torch, to_torch
from triptych.models.towers.interface import InputSpec, StreamingTower, Tower


class DoublingTower(Tower):
    """Doubles "pixel_values", one number to a sequence, in three layers. A negative number fails it."""

    max_num_seqs = 3
    num_layers = 3

    def __init__(self, *_):
        self.input_specs = {"pixel_values": InputSpec.fixed(1)}
        self.batches = []

    def seq_len(self, inputs):
        return 1

    def encode(self, items):
        values = torch.cat([item["pixel_values"] for item in items])
        self.batches.append(values.flatten().tolist())
        for _ in range(self.num_layers):
            yield
        if (values < 0).any():
            raise RuntimeError("a negative number")
        return [2 * item["pixel_values"] for item in items]


class MaskingTower(Tower):
    """Multiplies two named tensors."""

    max_num_seqs = 2

    def __init__(self, *_):
        self.input_specs = {"pixel_values": InputSpec.fixed(2), "pixel_mask": InputSpec.fixed(1)}

    def seq_len(self, inputs):
        return 1

    def encode(self, items):
        yield
        return [item["pixel_values"] * item["pixel_mask"] for item in items]


class CountingTower(StreamingTower):
    """Adds to each step of a stream its index in that stream."""

    max_num_seqs = 2

    def __init__(self, *_):
        self.input_specs = {"input_features": InputSpec.fixed(1)}

    def seq_len(self, inputs):
        return 1

    def encode(self, items, streams):
        outputs = []
        for item, stream in zip(items, streams, strict=True):
            features = item["input_features"]
            outputs.append(features + stream.num_computed_tokens + torch.arange(len(features))[:, None])
            stream.num_computed_tokens += len(features)
        return outputs


class PausableTower(Tower):
    """Wraps a tower. `layers` gets the number of the pass, from 0, for each layer that has run."""

    def __init__(self, tower, pause_at=()):
        """The tower waits for `resume` at the end of a layer whenever `len(layers)` is in `pause_at`."""
        self.input_specs = tower.input_specs
        self.max_num_seqs = tower.max_num_seqs
        self.layers = []
        self._tower = tower
        self._num_passes = 0
        self._pause_at = pause_at
        self._paused = threading.Semaphore(0)
        self._resumed = threading.Semaphore(0)

    def seq_len(self, inputs):
        return self._tower.seq_len(inputs)

    def encode(self, items):
        pass_number = self._num_passes
        self._num_passes += 1
        tower_pass = self._tower.encode(items)
        while True:
            try:
                next(tower_pass)
            except StopIteration as stop:
                return stop.value
            self.layers.append(pass_number)
            if len(self.layers) in self._pause_at:
                self._paused.release()
                assert self._resumed.acquire(timeout=60)
            yield

    async def wait_until_paused(self):
        assert await asyncio.to_thread(self._paused.acquire, timeout=60)

    async def resume(self):
        """Lets the tasks that a test has just started or cancelled reach the batcher, and then resumes."""
        for _ in range(20):
            await asyncio.sleep(0)
        self._resumed.release()


def pixel_values(*numbers):
    """The inputs of an item for DoublingTower, as the encoder receives them."""
    return {"pixel_values": from_torch(torch.tensor(numbers, dtype=torch.float32)[:, None])}


def to_list(embeddings):
    return to_torch(embeddings).flatten().tolist()
