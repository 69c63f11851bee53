"""The contracts between the tokenizer service and the processors of transcription models.

Such a model cross-attends to a window of audio, reads a stream, or is prompted with a clip.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from triptych.core.sampling import TimestampRule, TokenRule
from triptych.models.processing import AudioProcessor, MediaItem


@dataclass(frozen=True)
class DecoderPrompt:
    """The prompt and the sampling rules with which one window is decoded."""

    token_ids: tuple[int, ...]
    """The prompt, which ends at the position whose logits give the no-speech probability."""
    rules: tuple[TokenRule, ...]
    """Rules that force the language and task tokens, and then suppress tokens in the text."""
    timestamps: TimestampRule | None


@runtime_checkable
class WindowProcessor(Protocol):
    """The processor of a model that cross-attends to one window of audio at a time, as Whisper does."""

    sample_rate: int
    window_samples: int
    """The most samples in one window."""
    num_encoder_tokens: int
    """The number of embeddings that the tower returns for a window. Timestamps count in these."""
    settings: Mapping[str, Any]
    """Everything that decides a window's features. Cache keys include it."""
    eos_token_id: int
    """The token that ends a transcript. No token from this id on is text."""
    timestamp_begin: int
    """The id of the timestamp token for 0 s. Every higher id is a later timestamp."""
    no_speech_token_id: int

    def window_item(self, samples: NDArray[np.float32], key: str) -> MediaItem:
        """Returns the item, with the cache key `key`, for a window of at most `window_samples` samples."""

    def resolve_language(self, requested: str, *, translate: bool) -> str:
        """Returns a language's code, or "" if the model is to detect it. Refuses what the model cannot do."""

    def find_language(self, token_ids: Sequence[int]) -> str:
        """Returns the code of the language token among `token_ids`, or "" if there is none."""

    def language_prompt(self) -> DecoderPrompt:
        """Returns the prompt after which only a language token is allowed. The model must have some."""

    def decoder_prompt(
        self, language: str, *, translate: bool, with_timestamps: bool, previous_token_ids: Sequence[int]
    ) -> DecoderPrompt:
        """Returns the prompt for a window, conditioned on `previous_token_ids` as the text before it."""

    def alignment_prefix(self, language: str, *, translate: bool) -> tuple[int, ...]:
        """Returns the tokens that precede the text in the request that finds word timestamps."""


@runtime_checkable
class StreamProcessor(Protocol):
    """The processor of a model that adds one step of audio to each token's embedding, as Voxtral does."""

    sample_rate: int
    step_samples: int
    """The number of samples in a step, which is the audio of one token."""
    left_context_samples: int
    """The number of samples before a step on which its features depend."""
    right_context_samples: int
    """The number of samples after a step on which its features depend."""
    left_pad_steps: int
    """The number of steps of silence to put before the audio."""
    right_pad_steps: int
    """The number of steps of silence to put after the audio."""
    prompt_token_ids: tuple[int, ...]

    def step_features(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the features, [num_frames, num_mel_bins], of one step given with the context around it."""


@dataclass(frozen=True)
class AnswerHeader:
    """Characters of a model's answer, from `start` up to `end`, that are not part of the transcript."""

    start: int
    end: int
    language: str
    """The code of the language that the header names, or "" if it names none of the model's."""


@runtime_checkable
class AudioClipProcessor(AudioProcessor, Protocol):
    """The processor of a language model that transcribes the audio in its prompt, as Qwen3-ASR does.

    The model also takes conversations, of which its template may keep only the audio and the system's text.
    """

    languages: Mapping[str, str]
    """The model's name for each language that it knows, by code."""
    tokens_per_second: int
    """The most prompt tokens that a second of audio takes."""

    def transcription_prompt(self, context: str, language: str) -> str:
        """Returns the prompt's text, with the placeholder token. A `language` of "" is to be detected."""

    def find_headers(self, answer: str) -> list[AnswerHeader]:
        """Returns the parts of an answer that name its language or mark its start, in order."""
