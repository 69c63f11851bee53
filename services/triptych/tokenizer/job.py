"""A request once it is ready for the decoder."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams

_MAX_PIECE_TILES = 16


@dataclass(frozen=True)
class Media:
    key: str
    preprocess: Callable[[], NDArray[np.float32]]
    """Called, off the event loop, only if the encoder lacks the embeddings."""


class LiveMedia:
    """Tiles that are still coming. All are kept, so that they can be sent again."""

    def __init__(self) -> None:
        self.tiles: list[NDArray[np.float32]] = []
        self.is_complete = False
        self._news = asyncio.Event()

    def extend(self, tiles: list[NDArray[np.float32]]) -> None:
        self.tiles += tiles
        self._news.set()

    def close(self) -> None:
        self.is_complete = True
        self._news.set()

    async def pieces(self) -> AsyncIterator[NDArray[np.float32]]:
        """From the first tile on, as many at a time as have come."""
        sent = 0
        while sent < len(self.tiles) or not self.is_complete:
            if piece := self.tiles[sent : sent + _MAX_PIECE_TILES]:
                sent += len(piece)
                yield np.stack(piece)
            else:
                self._news.clear()
                await self._news.wait()


@dataclass(frozen=True)
class ProcessedRequest:
    prompt: Prompt
    sampling: SamplingParams
    media: tuple[Media, ...] = ()
    """One for each of the prompt's spans."""
    field_names: Mapping[str, str] = field(default_factory=dict)
    """The request's own names for what the decoder's errors may blame."""
    live: LiveMedia | None = None
    """Instead of `media`, for a live prompt."""
