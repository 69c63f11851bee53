"""Divides live audio into utterances, on the caller's word or at pauses. No clock and no I/O."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np

from triptych.core.errors import invalid
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.speech.loudness import FRAME_SECONDS, Frames, Meter
from triptych.v1 import transcription_pb2 as wire
from triptych.v1.transcription_pb2 import PauseDetection, TranscribeResponse

_ONSET_FRAMES = 3
_KEPT_FRAMES = round(30 / FRAME_SECONDS)
"""A commit takes up to so much of what pause detection has passed over."""


@dataclass(frozen=True)
class Begin:
    utterance: int
    seconds: float


class End(Enum):
    COMMIT = 1
    CLEAR = 2


News = TranscribeResponse | Begin | Samples | End
"""An event for the caller, or the next thing for the transcriber."""


class _Detector:
    def __init__(self, asked: PauseDetection) -> None:
        def value(name: str, default: float, highest: int) -> float:
            number: float = getattr(asked, name) if asked.HasField(name) else default  # type: ignore[arg-type]
            if not 0 <= number <= highest:
                raise invalid(name, f"must be from 0 to {highest}, not {number}")
            return number

        self.meter = Meter(value("threshold", 0.5, 1))
        self.prefix_frames = (
            round(value("prefix_padding_ms", 300, 5000) / 1000 / FRAME_SECONDS) + _ONSET_FRAMES
        )
        self.pause_frames = max(round(value("silence_duration_ms", 500, 60_000) / 1000 / FRAME_SECONDS), 1)


class Utterances:
    def __init__(self, rate: int) -> None:
        self._rate, self._frames = rate, Frames(rate)
        self._detector: _Detector | None = None
        self._passed_over: deque[Samples] = deque(maxlen=_KEPT_FRAMES)
        self._index = self._position = 0
        self.is_open = False

    def detect_pauses(self, asked: PauseDetection | None) -> None:
        self._detector = None if asked is None else _Detector(asked)

    def hear(self, samples: Samples) -> Iterator[News]:
        if not (detector := self._detector):
            yield from self._take(np.concatenate([self._frames.flush(), samples]))
            return
        for frame in self._frames.push(samples):
            detector.meter.add(frame)
            if self.is_open:
                yield from self._take(frame)
                if detector.meter.quiet_frames >= detector.pause_frames:
                    yield self._event(wire.UTTERANCE_EVENT_SPEECH_STOPPED)
                    yield from self._end(End.COMMIT)
                continue
            self._passed_over.append(frame)
            self._position += len(frame)
            if detector.meter.loud_frames >= _ONSET_FRAMES:
                self._passed_over = deque(list(self._passed_over)[-detector.prefix_frames :], _KEPT_FRAMES)
                yield self._event(wire.UTTERANCE_EVENT_SPEECH_STARTED, sum(map(len, self._passed_over)))
                yield from self._begin()

    def commit(self) -> Iterator[News]:
        yield from self._take(self._frames.flush())
        yield from self._begin()
        yield from self._end(End.COMMIT)

    def clear(self) -> Iterator[News]:
        self._position += len(self._frames.flush())
        self._passed_over.clear()
        yield from self._end(End.CLEAR)

    def _take(self, samples: Samples) -> Iterator[News]:
        if len(samples):
            yield from self._begin()
            self._position += len(samples)
            yield samples

    def _begin(self) -> Iterator[News]:
        if not self.is_open:
            self.is_open = True
            yield Begin(self._index, (self._position - sum(map(len, self._passed_over))) / self._rate)
            while self._passed_over:
                yield self._passed_over.popleft()

    def _end(self, end: End) -> Iterator[News]:
        yield self._event(
            wire.UTTERANCE_EVENT_COMMITTED if end is End.COMMIT else wire.UTTERANCE_EVENT_CLEARED
        )
        if self.is_open:
            self.is_open, self._index = False, self._index + 1
            yield end

    def _event(self, event: wire.UtteranceEvent.ValueType, samples_ago: int = 0) -> TranscribeResponse:
        seconds = (self._position - samples_ago) / self._rate
        return TranscribeResponse(utterance=self._index, event=event, position_seconds=seconds)
