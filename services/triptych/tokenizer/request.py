"""`ProcessedRequest`, the one form that a request has inside the tokenizer once it has been validated."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.models.processing import MediaItem
from triptych.tokenizer.parsers.reasoning import ReasoningRules
from triptych.tokenizer.parsers.tool_parser import ToolCallRules
from triptych.v1.inference_pb2 import RepetitionDetection

_MAX_STEPS_PER_CHUNK = 16


@dataclass(frozen=True)
class OutputOptions:
    """How the output processor turns a request's tokens into responses. The decoder never sees these."""

    num_choices: int = 1
    stop_strings: tuple[str, ...] = ()
    """The request's stop strings, which apply only after `min_tokens` and before any tool call."""
    eos_strings: tuple[str, ...] = ()
    """The family's stop strings, which stand in for an end-of-sequence token and so always apply."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    continues_prompt: bool = False
    """Whether the output continues the prompt's text, and so keeps a space that begins its first token."""
    strip_leading_whitespace: bool = False
    tool_call_rules: ToolCallRules | None = None
    """None if the output is not parsed for tool calls."""
    reasoning_rules: ReasoningRules | None = None
    """None if the output is not parsed for reasoning."""
    repetition_detection: RepetitionDetection | None = None
    unenforced_keywords: tuple[str, ...] = ()
    """What the first response reports in the field of this name."""


@dataclass(frozen=True)
class SchemaField:
    """A JSON Schema within a request's grammar."""

    grammar_index: int
    """Its index in llguidance's list of grammars."""
    param: str
    """The field of the request that gave it."""
    is_strict: bool


class StreamingFeatures:
    """The audio features of a streaming prompt, which keep arriving while the request runs.

    Every step is kept, so that all can be sent again after a failover.
    """

    def __init__(self) -> None:
        self.steps: list[NDArray[np.float32]] = []
        """The features of each step of audio, [num_frames, num_mel_bins]. A step is one token's audio."""
        self.is_complete = False
        self._changed = asyncio.Event()

    def extend(self, steps: list[NDArray[np.float32]]) -> None:
        self.steps += steps
        self._changed.set()

    def close(self) -> None:
        """Marks the end of the audio."""
        self.is_complete = True
        self._changed.set()

    async def chunks(self) -> AsyncIterator[NDArray[np.float32]]:
        """Yields all steps from the first as they arrive, as [num_steps, num_frames, num_mel_bins]."""
        num_sent = 0
        while num_sent < len(self.steps) or not self.is_complete:
            if chunk := self.steps[num_sent : num_sent + _MAX_STEPS_PER_CHUNK]:
                num_sent += len(chunk)
                yield np.stack(chunk)
            else:
                self._changed.clear()
                await self._changed.wait()


@dataclass(frozen=True)
class ProcessedRequest:
    """A validated and tokenized request, with all that is needed to run it again on another replica."""

    prompt: Prompt
    sampling: SamplingParams
    media: tuple[MediaItem, ...] = ()
    """The item of each of the prompt's spans."""
    output: OutputOptions = OutputOptions()
    param_names: Mapping[str, str] = field(default_factory=dict)
    """Maps the parameters that a decoder's errors name to the fields that the caller sent."""
    schemas_to_rewrite: tuple[SchemaField, ...] = ()
    """The schemas in `sampling.grammar` that `SchemaPreparer` has yet to fit to llguidance."""
    streaming_features: StreamingFeatures | None = None
    """For a streaming speech model, the audio of the prompt's only span. `media` is then empty."""
    audio_files: Mapping[str, bytes] = field(default_factory=dict)
    """For a chat request to a speech model, the files to transcribe, by their paths in the request."""
