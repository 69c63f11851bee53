"""What the encoder service needs of a tower: the model that turns preprocessed media into embeddings.

A tower encodes items. An item is a dict of named tensors, such as {"pixel_values": [num_seqs, 3, H, W]}.
The first axis of every tensor counts the item's sequences: the crops of an image, one window of audio,
or the steps of an audio stream. The encoder may cut an item along that axis to fill a batch.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triptych.core.errors import invalid

TowerInputs = Mapping[str, Tensor]
"""One item's tensors by name. Each is [num_seqs, ...], on the CPU and of any floating-point type."""

TowerPass = Generator[None, None, list[Tensor]]
"""A forward pass that yields at least once a layer, and returns [num_tokens, width] for each item."""


@dataclass(frozen=True)
class InputSpec:
    """The shapes that a tower accepts for one sequence of one named tensor."""

    min_shape: tuple[int, ...]
    max_shape: tuple[int, ...]
    """The shape that memory is profiled with. Where sizes vary, it is not a limit."""
    size_multiple: int = 0
    """Unless 0, the last two axes (height and width) may be any multiples of this from `min_shape` up."""

    @classmethod
    def fixed(cls, *shape: int) -> "InputSpec":
        """Describes a tensor whose sequences all have one shape."""
        return cls(min_shape=shape, max_shape=shape)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether one sequence may have this shape."""
        if not self.size_multiple:
            return shape == self.min_shape
        if len(shape) != len(self.min_shape) or shape[:-2] != self.min_shape[:-2]:
            return False
        sizes = zip(shape[-2:], self.min_shape[-2:], strict=True)
        return all(size >= min_size and size % self.size_multiple == 0 for size, min_size in sizes)


class BaseTower(ABC):
    """The inputs of a tower of either kind, `Tower` or `StreamingTower`."""

    input_specs: Mapping[str, InputSpec]
    """The tensors that every item must have, by name."""
    max_num_seqs: int
    """The most sequences in one batch, over all its items."""
    max_num_tokens: float = math.inf
    """The most tokens in one batch, which must be enough for any one item."""

    @abstractmethod
    def seq_len(self, inputs: TowerInputs) -> int:
        """The number of tokens (patches or frames) that the layers process for each sequence of an item."""

    def dummy_inputs(self, *, largest: bool) -> TowerInputs:
        """Returns a made-up item: the smallest, to warm up with, or a full batch of the largest sequences."""
        specs = self.input_specs
        if largest:
            return {name: torch.ones(self.max_num_seqs, *spec.max_shape) for name, spec in specs.items()}
        return {name: torch.zeros(1, *spec.min_shape) for name, spec in specs.items()}

    def check_inputs(self, inputs: TowerInputs) -> None:
        """Raises InvalidRequest unless an item has exactly the tensors and shapes that the tower takes."""
        if inputs.keys() != self.input_specs.keys():
            raise invalid("input", f"the tower takes {list(self.input_specs)}, not {list(inputs)}")
        for name, spec in self.input_specs.items():
            shape = tuple(inputs[name].shape[1:])
            if not spec.accepts(shape):
                problem = f"the tower takes inputs of {spec.min_shape}, not {shape}"
                raise invalid("input", problem if len(inputs) == 1 else f"{problem}, in {name}")
        lengths = {name: len(tensor) for name, tensor in inputs.items()}
        if len(set(lengths.values())) > 1:
            raise invalid("input", f"an item's tensors must agree in their first axis, but have {lengths}")


class Tower(BaseTower):
    """A tower that encodes each sequence independently of all others."""

    @abstractmethod
    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        """Returns the forward pass over a batch of items, which runs at most a layer for each `next`.

        Wherever it yields, the pass may be closed, or suspended while other passes of this tower run.
        """


@dataclass(eq=False)
class TowerStreamState:
    """Per-stream state of a streaming tower: its part of the KV cache, its position and its conv states."""

    cache_index: int
    """Which of the `max_streams` equal parts of the tower's KV cache the stream uses."""
    num_computed_tokens: int = 0
    conv_states: tuple[Tensor, ...] = ()
    """For each causal convolution, its last input frames. Empty before the stream's first step."""


class StreamingTower(BaseTower):
    """A causal tower, whose sequences are consecutive steps of an audio stream."""

    @abstractmethod
    def encode(self, items: Sequence[TowerInputs], streams: Sequence[TowerStreamState]) -> list[Tensor]:
        """Returns [num_tokens, width] embeddings for each item, which is the next steps of its own stream.

        A batch is short, so it runs whole. If it fails, no stream's state has advanced.
        """


def count_seqs(inputs: TowerInputs) -> int:
    """The number of sequences in an item."""
    return len(next(iter(inputs.values())))


def slice_seqs(inputs: TowerInputs, start: int, count: int) -> TowerInputs:
    """Returns an item that holds up to `count` of this item's sequences, from `start` on."""
    return {name: tensor[start : start + count] for name, tensor in inputs.items()}


def split_by_item(embeddings: Tensor, items: Sequence[TowerInputs]) -> list[Tensor]:
    """Splits a batch's [num_seqs, tokens, width] embeddings into [num_tokens, width] for each item."""
    parts = embeddings.split_with_sizes([count_seqs(item) for item in items])
    return [part.flatten(0, 1) for part in parts]


def run_to_completion(tower_pass: TowerPass) -> list[Tensor]:
    """Runs the rest of a pass, and returns its embeddings."""
    while True:
        try:
            next(tower_pass)
        except StopIteration as stop:
            embeddings: list[Tensor] = stop.value
            return embeddings
