"""Groups an answer's deltas into blocks, each of which is reasoning, text or one tool call."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from triptych.v1.inference_pb2 import GenerateResponse

Kind = Literal["reasoning", "text", "tool_call"]


@dataclass
class Block:
    """One block. A tool call's text is its arguments."""

    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class EventType(Enum):
    START = "start"
    DELTA = "delta"
    END = "end"


class BlockEvent(NamedTuple):
    """A step in a block's life. Only a delta has `text`."""

    type: EventType
    block: Block
    text: str = ""


class Blocks:
    """The blocks of one choice. At most one is open at a time."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._is_open = False

    @classmethod
    def of(cls, choice: GenerateResponse) -> list[Block]:
        """Returns the blocks of a whole choice."""
        blocks = cls()
        for _ in blocks.push(choice):
            pass
        return blocks.all

    def push(self, delta: GenerateResponse) -> Iterator[BlockEvent]:
        """Adds a delta, and yields what it changes. The last delta ends the last block."""
        # A delta may join the end of a call to the text that follows it.
        continuations = list(itertools.takewhile(lambda call: not call.id, delta.tool_calls))
        for call in continuations:
            if call.arguments:
                yield from self._append("tool_call", call.arguments)
        if delta.reasoning:
            yield from self._append("reasoning", delta.reasoning)
        if delta.text:
            yield from self._append("text", delta.text)
        for call in delta.tool_calls[len(continuations) :]:
            if call.id:
                yield from self._start(Block(len(self.all), "tool_call", call.id, call.name))
            if call.arguments:
                yield from self._append("tool_call", call.arguments)
        if delta.finish_reason:
            yield from self._end()

    def _append(self, kind: Kind, text: str) -> Iterator[BlockEvent]:
        if not self._is_open or self.all[-1].kind != kind:
            yield from self._start(Block(len(self.all), kind))
        self.all[-1].pieces.append(text)
        yield BlockEvent(EventType.DELTA, self.all[-1], text)

    def _start(self, block: Block) -> Iterator[BlockEvent]:
        yield from self._end()
        self.all.append(block)
        self._is_open = True
        yield BlockEvent(EventType.START, block)

    def _end(self) -> Iterator[BlockEvent]:
        if self._is_open:
            self._is_open = False
            yield BlockEvent(EventType.END, self.all[-1])
