"""Divides live audio into utterances, at the caller's commits or at pauses."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import numpy as np

from triptych.core.errors import invalid
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.speech.voice_activity import FRAME_SECONDS, FrameBuffer, StreamingVad
from triptych.v1.transcription_pb2 import (
    UTTERANCE_EVENT_CLEARED,
    UTTERANCE_EVENT_COMMITTED,
    UTTERANCE_EVENT_SPEECH_STARTED,
    UTTERANCE_EVENT_SPEECH_STOPPED,
    PauseDetection,
    TranscribeResponse,
    UtteranceEvent,
)

_ONSET_FRAMES = 3
"""The number of consecutive loud frames that begin an utterance."""
_MAX_SKIPPED_FRAMES = round(30 / FRAME_SECONDS)
"""A commit between utterances takes up to this many of the frames that pause detection has skipped."""


@dataclass(frozen=True)
class UtteranceStart:
    """Marks the start of an utterance, whose samples follow."""

    index: int
    start_seconds: float


class UtteranceEnd(Enum):
    """Marks the end of an utterance, and says whether its transcript is to be finished or dropped."""

    COMMIT = 1
    CLEAR = 2


SplitterOutput = TranscribeResponse | UtteranceStart | Samples | UtteranceEnd
"""An event for the caller, or the next marker or samples for the transcriber."""


class _PauseDetector:
    """A caller's pause detection options, validated and converted to frames, and their VAD."""

    def __init__(self, options: PauseDetection) -> None:
        self.vad = StreamingVad(_read_option(options, "threshold", default=0.5, maximum=1))
        prefix_ms = _read_option(options, "prefix_padding_ms", default=300, maximum=5000)
        silence_ms = _read_option(options, "silence_duration_ms", default=500, maximum=60_000)
        self.prefix_frames = round(prefix_ms / 1000 / FRAME_SECONDS) + _ONSET_FRAMES
        """The number of past frames that an utterance includes when its onset is detected."""
        self.pause_frames = max(round(silence_ms / 1000 / FRAME_SECONDS), 1)
        """The number of consecutive quiet frames that end an utterance."""


def _read_option(
    options: PauseDetection,
    name: Literal["threshold", "prefix_padding_ms", "silence_duration_ms"],
    *,
    default: float,
    maximum: int,
) -> float:
    value: float = getattr(options, name) if options.HasField(name) else default
    if not 0 <= value <= maximum:
        raise invalid(name, f"must be from 0 to {maximum}, not {value}")
    return value


class UtteranceSplitter:
    """Divides live audio into utterances, at the caller's commits or at pauses. It uses no clock or I/O."""

    def __init__(self, sample_rate: int) -> None:
        self.in_utterance = False
        self._sample_rate = sample_rate
        self._frame_buffer = FrameBuffer(sample_rate)
        self._detector: _PauseDetector | None = None
        # The latest frames since the last utterance, which the next one may include.
        self._skipped_frames: deque[Samples] = deque(maxlen=_MAX_SKIPPED_FRAMES)
        self._utterance_index = 0
        self._num_samples = 0

    def set_pause_detection(self, options: PauseDetection | None) -> None:
        """Turns pause detection on, or off with None. Without it, only the caller ends an utterance."""
        self._detector = None if options is None else _PauseDetector(options)

    def push(self, samples: Samples) -> Iterator[SplitterOutput]:
        """Adds audio, and yields the samples, markers and events that follow from it."""
        detector = self._detector
        if not detector:
            yield from self._append(np.concatenate([self._frame_buffer.flush(), samples]))
            return
        for frame in self._frame_buffer.push(samples):
            detector.vad.push(frame)
            if self.in_utterance:
                yield from self._append(frame)
                if detector.vad.num_quiet_frames >= detector.pause_frames:
                    yield self._event(UTTERANCE_EVENT_SPEECH_STOPPED)
                    yield from self._end_utterance(UtteranceEnd.COMMIT)
                continue
            self._skipped_frames.append(frame)
            self._num_samples += len(frame)
            if detector.vad.num_loud_frames >= _ONSET_FRAMES:
                while len(self._skipped_frames) > detector.prefix_frames:
                    self._skipped_frames.popleft()
                yield self._event(UTTERANCE_EVENT_SPEECH_STARTED, samples_ago=self._count_skipped_samples())
                yield from self._start_utterance()

    def commit(self) -> Iterator[SplitterOutput]:
        """Ends the open utterance. If none is open, the skipped frames become one, even if there are none."""
        yield from self._append(self._frame_buffer.flush())
        yield from self._start_utterance()
        yield from self._end_utterance(UtteranceEnd.COMMIT)

    def clear(self) -> Iterator[SplitterOutput]:
        """Drops all the audio since the last commit."""
        self._num_samples += len(self._frame_buffer.flush())
        self._skipped_frames.clear()
        yield from self._end_utterance(UtteranceEnd.CLEAR)

    def _append(self, samples: Samples) -> Iterator[SplitterOutput]:
        """Adds samples to the open utterance, or starts one with them."""
        if len(samples):
            yield from self._start_utterance()
            self._num_samples += len(samples)
            yield samples

    def _start_utterance(self) -> Iterator[SplitterOutput]:
        """Starts an utterance with the skipped frames, unless one is open."""
        if self.in_utterance:
            return
        self.in_utterance = True
        start_sample = self._num_samples - self._count_skipped_samples()
        yield UtteranceStart(self._utterance_index, start_seconds=start_sample / self._sample_rate)
        while self._skipped_frames:
            yield self._skipped_frames.popleft()

    def _end_utterance(self, end: UtteranceEnd) -> Iterator[SplitterOutput]:
        """Reports a commit or a clear to the caller, and ends the utterance if one is open."""
        yield self._event(
            UTTERANCE_EVENT_COMMITTED if end is UtteranceEnd.COMMIT else UTTERANCE_EVENT_CLEARED
        )
        if self.in_utterance:
            self.in_utterance = False
            self._utterance_index += 1
            yield end

    def _count_skipped_samples(self) -> int:
        return sum(map(len, self._skipped_frames))

    def _event(self, event: UtteranceEvent.ValueType, samples_ago: int = 0) -> TranscribeResponse:
        seconds = (self._num_samples - samples_ago) / self._sample_rate
        return TranscribeResponse(utterance=self._utterance_index, event=event, position_seconds=seconds)
