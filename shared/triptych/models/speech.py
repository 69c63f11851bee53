"""What a speech family gives the tokenizer. Its model hears either a window at a time or a stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from triptych.core.sampling import TimestampRule, TokenRule


@dataclass(frozen=True)
class Opening:
    """How a window's decode begins."""

    prompt_ids: tuple[int, ...]
    """They end where the model says how likely it is that nobody speaks."""
    rules: tuple[TokenRule, ...]
    timestamps: TimestampRule | None


class WindowProcessor(Protocol):
    sample_rate: int
    window_samples: int
    rows: int
    """The embeddings that the tower gives for one window. A timestamp counts in these."""
    settings: Mapping[str, Any]
    first_control_token: int
    """It ends a transcript, and no token from it on is text."""
    first_timestamp: int
    no_speech_token: int

    def tiles(self, window: NDArray[np.float32]) -> NDArray[np.float32]: ...

    def language(self, asked: str, translate: bool) -> str:
        """The code, or nothing if the model is to detect it. Refuses what the model cannot do."""

    def language_among(self, token_ids: Sequence[int]) -> str: ...

    def opening(self, language: str, translate: bool, timed: bool, context: Sequence[int]) -> Opening:
        """`context` is text that might come before."""

    def alignment_opening(self, language: str, translate: bool) -> tuple[int, ...]:
        """What comes before the text in the pass that times its words."""


@runtime_checkable
class StreamProcessor(Protocol):
    """Each position of the model adds the embedding of one step of audio to that of its token."""

    sample_rate: int
    step_samples: int
    margins: tuple[int, int]
    """The samples before and after a step that its features depend on."""
    prompt_ids: tuple[int, ...]
    silent_steps: tuple[int, int]
    """Steps of silence to put before and after the audio."""

    def tile(self, step: NDArray[np.float32]) -> NDArray[np.float32]:
        """The features of one step, given with its margins."""
