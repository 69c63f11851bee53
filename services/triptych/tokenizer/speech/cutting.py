"""Cuts a stream of samples at its pauses: into windows, clips, or segments for a streaming model."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from triptych.models.speech import StreamProcessor
from triptych.tokenizer.media.samples import NO_SAMPLES, Samples
from triptych.tokenizer.request import StreamingFeatures
from triptych.tokenizer.speech.voice_activity import (
    FRAME_SECONDS,
    FrameBuffer,
    StreamingVad,
    frame_energies,
    samples_per_frame,
)
from triptych.tokenizer.thread_pools import run_in_media_pool

_SHORT_PAUSE_FRAMES = 10
_LONG_PAUSE_FRAMES = 30
_PAUSE_ENERGY_RATIO = 0.003
"""A pause's energy is at most this fraction of its window's mean."""
_OVERLAP_DIVISOR = 5
"""Where there is no pause, two windows overlap by up to a fifth of their length."""
_OVERLAP_SEARCH_FRAMES = 50
"""The later of two overlapping windows begins at the quietest of this many frames."""
_SEGMENT_PAUSE_FRAMES = 0.6 / FRAME_SECONDS
"""The pause that ends a segment at three quarters of its maximum length."""


@dataclass(frozen=True)
class Window:
    """Up to 30 s of audio, which a model transcribes at once."""

    start_sample: int
    samples: Samples
    overlaps_previous: bool = False
    overlaps_next: bool = False
    is_whole_audio: bool = False


def cut_windows(chunks: AsyncIterator[Samples], sample_rate: int, max_samples: int) -> AsyncIterator[Window]:
    """Yields windows of up to `max_samples` that end in pauses, or that overlap where there is no pause."""
    return _cut(chunks, sample_rate, max_samples, _find_cut)


def cut_clips(chunks: AsyncIterator[Samples], sample_rate: int, max_samples: int) -> AsyncIterator[Window]:
    """Yields windows of up to `max_samples` that never overlap, since untimed texts cannot be joined."""
    return _cut(chunks, sample_rate, max_samples, _find_quietest_cut)


async def _cut(
    chunks: AsyncIterator[Samples],
    sample_rate: int,
    max_samples: int,
    find_cut: Callable[[Samples, int], tuple[int, int]],
) -> AsyncIterator[Window]:
    pending = [NO_SAMPLES]
    num_pending = 0
    start_sample = 0
    overlaps_previous = False
    async for chunk in chunks:
        pending.append(chunk)
        num_pending += len(chunk)
        while num_pending > max_samples:
            samples = np.concatenate(pending)
            end, next_start = find_cut(samples[:max_samples], sample_rate)
            overlaps_next = next_start < end
            yield Window(
                start_sample, samples[:end], overlaps_previous=overlaps_previous, overlaps_next=overlaps_next
            )
            pending = [samples[next_start:]]
            num_pending -= next_start
            start_sample += next_start
            overlaps_previous = overlaps_next
    if num_pending:
        samples = np.concatenate(pending)
        yield Window(
            start_sample, samples, overlaps_previous=overlaps_previous, is_whole_audio=start_sample == 0
        )


def _find_cut(samples: Samples, sample_rate: int) -> tuple[int, int]:
    """Returns the sample at which to end this full window, and the sample at which to begin the next."""
    energies = frame_energies(samples, sample_rate)
    num_frames = len(energies)
    frame_size = samples_per_frame(sample_rate)
    candidates = np.arange(num_frames * 3 // 5, num_frames - _SHORT_PAUSE_FRAMES)
    short_average = _moving_average(energies, _SHORT_PAUSE_FRAMES)
    is_pause = short_average[candidates] <= _PAUSE_ENERGY_RATIO * energies.mean()
    # Reversed, so that the latest wins a tie.
    pauses = candidates[is_pause][::-1]
    if len(pauses):
        # The longest pause is the most likely end of a sentence.
        long_average = _moving_average(energies, _LONG_PAUSE_FRAMES)
        cut = int(pauses[long_average[pauses].argmin()]) * frame_size
        return cut, cut
    earliest = num_frames - num_frames // _OVERLAP_DIVISOR
    quietest = earliest + int(energies[earliest : earliest + _OVERLAP_SEARCH_FRAMES].argmin())
    return len(samples), quietest * frame_size


def _find_quietest_cut(samples: Samples, sample_rate: int) -> tuple[int, int]:
    """Like `_find_cut`, but takes the best pause in the last two thirds, however poor it is."""
    energies = frame_energies(samples, sample_rate)
    # The long average prefers the end of a sentence, and the short one keeps the cut out of a word.
    loudness = _moving_average(energies, _LONG_PAUSE_FRAMES) + _moving_average(energies, _SHORT_PAUSE_FRAMES)
    # Latest first, so that the latest wins a tie. Nearer the end, the long average takes in padding.
    candidates = np.arange(len(energies) - _LONG_PAUSE_FRAMES // 2, len(energies) // 3, -1)
    cut = int(candidates[loudness[candidates].argmin()]) * samples_per_frame(sample_rate)
    return cut, cut


def _moving_average(values: NDArray[np.float32], size: int) -> NDArray[np.floating]:
    return np.convolve(values, np.ones(size) / size, "same")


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
