"""Cuts a stream of samples into segments, each of which is one request to a streaming model."""

from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

from triptych.models.speech import StreamProcessor
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.request import StreamingFeatures
from triptych.tokenizer.speech.voice_activity import FRAME_SECONDS, FrameBuffer, StreamingVad
from triptych.tokenizer.thread_pools import run_in_media_pool

_SEGMENT_PAUSE_FRAMES = 0.6 / FRAME_SECONDS
"""The pause that ends a segment at three quarters of its maximum length."""


class AudioSegment:
    """The audio of one request to a streaming model. Its features grow as samples are appended."""

    def __init__(self, processor: StreamProcessor, start_sample: int) -> None:
        self.start_sample = start_sample
        self.num_samples = 0
        """The number of samples appended so far, which leaves out the padding."""
        self.features = StreamingFeatures()
        self._processor = processor
        num_padding = processor.left_context_samples + processor.left_pad_steps * processor.step_samples
        # The samples whose steps have no features yet, after the left context of the first such step.
        self._pending = [np.zeros(num_padding, np.float32)]

    def append(self, samples: Samples) -> None:
        """Adds audio, whose features the next `update_features` computes."""
        self._pending.append(samples)
        self.num_samples += len(samples)

    def append_padding(self) -> None:
        """Adds the silence that completes the last step and lets the model finish its text."""
        processor = self._processor
        num_padding = -self.num_samples % processor.step_samples
        num_padding += processor.right_pad_steps * processor.step_samples + processor.right_context_samples
        self._pending.append(np.zeros(num_padding, np.float32))

    def extract_new_steps(self) -> list[NDArray[np.float32]]:
        """Returns the features of each step that has become complete since the last call.

        Each step is computed alone, so that its bits do not depend on how the audio was chunked.
        """
        processor = self._processor
        samples = np.concatenate(self._pending)
        size = processor.left_context_samples + processor.step_samples + processor.right_context_samples
        starts = range(0, len(samples) - size + 1, processor.step_samples)
        self._pending = [samples[len(starts) * processor.step_samples :]]
        return [processor.step_features(samples[start : start + size]) for start in starts]

    async def update_features(self) -> None:
        """Extracts the new steps on a media thread, and adds them to `features`."""
        self.features.extend(await run_in_media_pool(self.extract_new_steps))

    async def close(self) -> None:
        """Pads the audio and completes `features`."""
        self.append_padding()
        await self.update_features()
        self.features.close()


async def cut_segments(
    chunks: AsyncIterator[Samples], processor: StreamProcessor, max_samples: int
) -> AsyncIterator[AudioSegment]:
    """Yields each segment as it begins, and keeps appending to it while the caller awaits the next.

    A segment ends at a pause, at `max_samples` (a whole number of frames), or when the audio stalls.
    """
    vad = StreamingVad()
    position = 0
    segment: AudioSegment | None = None
    async for frames, is_end in _split_into_frames(chunks, processor.sample_rate):
        for frame in frames:
            if not segment:
                segment = AudioSegment(processor, start_sample=position)
                yield segment
            segment.append(frame)
            vad.push(frame)
            position += len(frame)
            # Over the last quarter of the maximum length, ever shorter pauses will do.
            pause_scale = 4 * (1 - segment.num_samples / max_samples)
            if pause_scale < 1 and vad.num_quiet_frames >= pause_scale * _SEGMENT_PAUSE_FRAMES:
                await segment.close()
                segment = None
        if segment and is_end:
            await segment.close()
            segment = None
        elif segment and frames:
            await segment.update_features()


async def _split_into_frames(
    chunks: AsyncIterator[Samples], sample_rate: int
) -> AsyncIterator[tuple[list[Samples], bool]]:
    """Yields each chunk's frames, and whether the audio stalls or ends there, perhaps in a short frame."""
    buffer = FrameBuffer(sample_rate)

    def last_frames() -> list[Samples]:
        leftover = buffer.flush()
        return [leftover] if len(leftover) else []

    async for chunk in chunks:
        if len(chunk):
            yield list(buffer.push(chunk)), False
        else:
            yield last_frames(), True
    yield last_frames(), True
