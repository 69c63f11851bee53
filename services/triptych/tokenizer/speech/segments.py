"""Cuts a stream of samples into bounded segments, whose features grow as the audio comes."""

from collections.abc import AsyncIterator

import numpy as np

from triptych.models.speech import StreamProcessor
from triptych.tokenizer.job import LiveMedia
from triptych.tokenizer.media.samples import NO_SAMPLES, Samples
from triptych.tokenizer.speech.loudness import FRAME_SECONDS, Frames, Meter
from triptych.tokenizer.threads import run_in_media_pool

_PAUSE_FRAMES = 0.6 / FRAME_SECONDS


class Segment:
    def __init__(self, preprocessor: StreamProcessor, start: int) -> None:
        self.start, self.length, self.media = start, 0, LiveMedia()
        self._preprocessor, self._step = preprocessor, preprocessor.step_samples
        self._unread = [
            np.zeros(preprocessor.margins[0] + preprocessor.silent_steps[0] * self._step, np.float32)
        ]

    def add(self, samples: Samples) -> None:
        self._unread.append(samples)
        self.length += len(samples)

    def pad(self) -> None:
        steps, margin = self._preprocessor.silent_steps[1], self._preprocessor.margins[1]
        self._unread.append(np.zeros(-self.length % self._step + steps * self._step + margin, np.float32))

    def new_tiles(self) -> list[Samples]:
        """One step at a time, so that the bits do not depend on how the audio was sliced."""
        samples, size = np.concatenate(self._unread), self._step + sum(self._preprocessor.margins)
        starts = range(0, len(samples) - size + 1, self._step)
        self._unread = [samples[len(starts) * self._step :]]
        return [self._preprocessor.tile(samples[start : start + size]) for start in starts]

    async def publish(self) -> None:
        self.media.extend(await run_in_media_pool(None, self.new_tiles))

    async def close(self) -> None:
        self.pad()
        await self.publish()
        self.media.close()


async def cut_segments(
    blocks: AsyncIterator[Samples], preprocessor: StreamProcessor, longest: int
) -> AsyncIterator[Segment]:
    """Each is given as it begins, and is fed while the next is awaited. `longest` is in whole frames."""
    frames, meter, position = Frames(preprocessor.sample_rate), Meter(), 0
    segment: Segment | None = None

    async def until_stalled() -> AsyncIterator[list[Samples]]:
        async for block in blocks:
            yield list(frames.push(block)) if len(block) else [frames.flush(), NO_SAMPLES]
        yield [frames.flush(), NO_SAMPLES]

    async for run in until_stalled():
        for frame in run:
            if len(frame):
                if not segment:
                    yield (segment := Segment(preprocessor, position))
                segment.add(frame)
                meter.add(frame)
                position += len(frame)
            # Over the last quarter, ever shorter pauses will do.
            left = 4 * (1 - segment.length / longest) if segment else 1
            if segment and (frame is NO_SAMPLES or (left < 1 and meter.quiet_frames >= left * _PAUSE_FRAMES)):
                await segment.close()
                segment = None
        if segment and run:
            await segment.publish()
