"""Decodes an audio file to mono samples a chunk at a time, so that memory does not grow with its length.

libsndfile reads what it can. FFmpeg reads the rest, and is given the file's bytes and nothing else.
"""

import math
import os
import time
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import suppress
from typing import IO, Any

import av
import numpy as np
import soundfile

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.errors import invalid
from triptych.core.sizes import MIB
from triptych.tokenizer.media.containers import open_container
from triptych.tokenizer.media.samples import NO_SAMPLES, Resampler, Samples, to_mono
from triptych.tokenizer.thread_pools import run_in_media_pool

MAX_SECONDS_FLAG = "--max-audio-seconds"

_CHUNK_SECONDS = 10
_STEP_CPU_SECONDS = 0.05
"""Decoding gives up its thread after this long, so that others get a turn and a hang-up stops it."""
_OPENING_CPU_SECONDS = 0.5
"""The longest that opening a file reads ahead."""
# Decoding may take this much CPU time at first, and this much more for each second of audio that it gives.
# Ordinary files take less than a tenth of that.
_BASE_CPU_SECONDS = 5.0
_CPU_SECONDS_PER_AUDIO_SECOND = 0.15
_MAX_VALUES = 1 << 32
"""The most samples in a file, over all channels: three hours of eight channels at 48 kHz."""
_MAX_PACKET_BYTES = 32 * MIB
_MAX_VALUES_PER_READ = 1 << 21
"""The most values, over all channels, to take from libsndfile at once."""
_SAMPLE_RATES = range(1000, 768_001)
_MAX_AMPLITUDE = 1e5
_UNKNOWN_LENGTH = 2**40
"""A sample count from libsndfile that is this large means that the header gives none."""
_CONCATENABLE_SIGNATURES = (b"OggS", b"ID3", b"\xff")
"""Ogg and MP3. libsndfile stops silently where such files were joined, or at its guess of an MP3's length."""

_FFMPEG_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mlp,mov,mp3,mpeg,mpegts,mxf,nut,ogg,rm,"
    "truehd,tta,w64,wav,wv"
)
"""The containers that FFmpeg may open. None of them names other files, as a playlist does."""
_FORMATS_WITH_UNRELIABLE_TIMESTAMPS = ("mpeg", "mpegts")
# A jump in a track's timestamps is filled with silence if its length is between these two.
_MIN_GAP_SECONDS = 0.2
_MAX_GAP_SECONDS = 3600

_ID3_HEADER_BYTES = 10
_OGG_HEADER_BYTES = 27
_OGG_MAX_LACING_VALUES = 255
_OGG_BEGINS_STREAM_FLAG = 2
_MAX_CONCATENATED_FILES = 10_000

_Block = tuple[Samples, int] | None
"""[num_samples, num_channels] and their rate in Hz, or None after work that has given no samples."""


class AudioReader:
    """Reads `file`, which it owns, as mono samples at `sample_rate` Hz. Errors name the request's `param`.

    Like a player, it skips damaged packets, and reads as much as there is of a truncated file.
    `limit_name` tells the caller where `max_seconds` comes from.
    """

    def __init__(
        self,
        file: IO[bytes],
        sample_rate: int,
        max_seconds: float,
        param: str,
        limit_name: str = MAX_SECONDS_FLAG,
    ) -> None:
        self.expected_seconds = 0.0
        """The duration that the header gives, or 0 if it gives none."""
        self.cpu_seconds = 0.0
        """The CPU time that decoding has taken so far."""
        self._max_seconds = max_seconds
        self._limit_name = limit_name
        self._param = param
        self._decoded_seconds = 0.0
        self._chunks = self._resampled_chunks(file, sample_rate)
        self._first_chunk: Samples | None = None
        # Reading ahead refuses a bad file now.
        self._first_chunk = self._step(_OPENING_CPU_SECONDS)

    def read(self) -> Samples:
        """Returns the next chunk, of about ten seconds, or no samples at the end."""
        while (chunk := self._step()) is None:
            raise_if_cancelled()
        return chunk

    def read_seconds(self, seconds: int) -> Samples:
        """Returns enough whole chunks to cover `seconds`, or all that is left."""
        num_chunks = math.ceil(seconds / _CHUNK_SECONDS)
        return np.concatenate([self.read() for _ in range(num_chunks)])

    async def chunks(self) -> AsyncIterator[Samples]:
        """Yields the remaining chunks, which are decoded in short steps on media threads."""
        while True:
            chunk = await run_in_media_pool(self._step)
            if chunk is None:
                continue
            if not len(chunk):
                return
            yield chunk

    def _step(self, max_cpu_seconds: float = _STEP_CPU_SECONDS) -> Samples | None:
        """Returns the next chunk, no samples at the end, or None if the time runs out before either."""
        chunk = self._first_chunk
        self._first_chunk = None
        start = time.thread_time()
        while chunk is None and time.thread_time() - start < max_cpu_seconds:
            chunk = next(self._chunks, NO_SAMPLES)
        self.cpu_seconds += time.thread_time() - start
        if self.cpu_seconds > _BASE_CPU_SECONDS + _CPU_SECONDS_PER_AUDIO_SECOND * self._decoded_seconds:
            raise invalid(self._param, "the file takes too long to decode for the sound that it holds")
        return chunk

    def _resampled_chunks(self, file: IO[bytes], sample_rate: int) -> Iterator[Samples | None]:
        """Downmixes and resamples the audio, and yields it in chunks, with None after each block of work."""
        resampler = Resampler(sample_rate)
        pending: list[Samples] = []
        num_values = 0
        yielded_seconds = 0.0
        for block in self._decode_file(file):
            if block:
                samples, source_rate = block
                if source_rate not in _SAMPLE_RATES:
                    raise invalid(self._param, f"a sample rate of {source_rate} Hz is not one for speech")
                if not np.isfinite(samples).all():
                    raise invalid(self._param, "the recording has samples that are not finite numbers")
                num_values += samples.size
                self._decoded_seconds += len(samples) / source_rate
                self._check_length(self._decoded_seconds, num_values)
                mono = to_mono(samples.clip(-_MAX_AMPLITUDE, _MAX_AMPLITUDE))
                pending.append(resampler.push(mono, source_rate))
            if self._decoded_seconds - yielded_seconds < _CHUNK_SECONDS:
                yield None
                continue
            yield np.concatenate(pending)
            pending = []
            yielded_seconds = self._decoded_seconds
        last_chunk = np.concatenate([*pending, resampler.flush()])
        if len(last_chunk):
            yield last_chunk
        elif not yielded_seconds:
            raise invalid(self._param, "the recording has no samples that can be read")

    def _decode_file(self, file: IO[bytes]) -> Iterator[_Block]:
        """Yields the blocks of each of the files that were joined into this one, and then closes it."""
        with file:
            file_slices = yield from _split_concatenated(file)
            for file_slice in file_slices:
                yield from self._decode(file_slice)
                yield None

    def _decode(self, file: "_FileSlice") -> Iterator[_Block]:
        """Yields the blocks of one file. FFmpeg resumes wherever libsndfile gives up."""
        num_already_read = 0
        is_concatenable = file.read(4).startswith(_CONCATENABLE_SIGNATURES)
        file.seek(0)
        if not is_concatenable:
            with suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as sound:
                if sound.frames < _UNKNOWN_LENGTH:
                    self.expected_seconds = sound.frames / sound.samplerate
                    self._check_length(self.expected_seconds, sound.frames * sound.channels)
                samples_per_read = min(sound.samplerate, _MAX_VALUES_PER_READ // sound.channels)
                while len(samples := sound.read(samples_per_read, dtype="float32", always_2d=True)):
                    num_already_read += len(samples)
                    yield samples, sound.samplerate
                if num_already_read:
                    return
        decoder = _FFmpegDecoder(file, self._param)
        self.expected_seconds = decoder.expected_seconds
        num_to_skip = num_already_read
        for block in decoder.decode():
            yield None
            if not block:
                continue
            samples, source_rate = block
            # One packet can hold hours.
            max_samples = min(_CHUNK_SECONDS * source_rate, _MAX_VALUES_PER_READ // samples.shape[1])
            for start in range(num_to_skip, len(samples), max_samples):
                yield samples[start : start + max_samples], source_rate
            num_to_skip = max(num_to_skip - len(samples), 0)

    def _check_length(self, seconds: float, num_values: int) -> None:
        if seconds > self._max_seconds + 1e-3:
            raise invalid(
                self._param, f"the recording is longer than {self._max_seconds:g} s ({self._limit_name})"
            )
        if num_values > _MAX_VALUES:
            problem = f"the recording has more than {_MAX_VALUES} samples over all its channels"
            raise invalid(self._param, f"{problem}; send it at a lower rate or with fewer channels")


class _FileSlice:
    """A byte range of a file, as a read-only file. It has no name, so decoders go by its contents."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file = file
        self._start = start
        self._size = end - start
        self._position = 0

    def read(self, size: int) -> bytes:
        self._file.seek(self._start + self._position)
        num_bytes = max(min(size, self._size - self._position), 0)
        data = self._file.read(num_bytes)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = min(max(origins[whence] + offset, 0), 2 * self._size)
        return self._position

    def tell(self) -> int:
        return self._position


def _split_concatenated(file: IO[bytes]) -> Generator[None, None, list[_FileSlice]]:
    """Splits Ogg files that were joined, and skips an ID3 tag that was put before another container.

    It yields after each Ogg page, of which there can be millions, and returns the slices.
    """
    size = file.seek(0, os.SEEK_END)
    starts = [_container_start(file, size)]
    position = 0
    previous_begins_stream = True
    while True:
        page = _FileSlice(file, position, size).read(_OGG_HEADER_BYTES + _OGG_MAX_LACING_VALUES)
        if not page.startswith(b"OggS") or len(page) <= _OGG_HEADER_BYTES:
            break
        # A file opens with the first page of each of its streams.
        begins_stream = bool(page[5] & _OGG_BEGINS_STREAM_FLAG)
        if begins_stream and not previous_begins_stream and len(starts) < _MAX_CONCATENATED_FILES:
            starts.append(position)
        previous_begins_stream = begins_stream
        # The header ends with the number of lacing values, which add up to the length of the page's body.
        num_lacing_values = page[_OGG_HEADER_BYTES - 1]
        body_bytes = sum(page[_OGG_HEADER_BYTES : _OGG_HEADER_BYTES + num_lacing_values])
        position += _OGG_HEADER_BYTES + num_lacing_values + body_bytes
        yield None
    ends = [*starts[1:], size]
    return [_FileSlice(file, start, end) for start, end in zip(starts, ends, strict=True)]


def _container_start(file: IO[bytes], size: int) -> int:
    """Returns the offset after an ID3 tag that precedes a WAV, AIFF or Ogg file, or else 0."""
    header = _FileSlice(file, 0, size).read(_ID3_HEADER_BYTES)
    if not header.startswith(b"ID3"):
        return 0
    # The header's last four bytes give the tag's length, seven bits in each.
    tag_bytes = sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
    tag_end = _ID3_HEADER_BYTES + tag_bytes
    signature = _FileSlice(file, tag_end, size).read(4)
    return tag_end if signature in (b"RIFF", b"FORM", b"OggS") else 0


class _FFmpegDecoder:
    """Decodes the best audio track of a container through PyAV."""

    def __init__(self, file: _FileSlice, param: str) -> None:
        self._param = param
        file.seek(0)
        is_mp4 = file.read(8)[4:] == b"ftyp"
        file.seek(0)
        try:
            # Opening a video would otherwise decode its first pictures, however large.
            self._container = open_container(file, _FFMPEG_FORMATS, {"max_pixels": "1"})
        except (av.FFmpegError, OSError, ValueError):
            hint = "WAV, MP3, M4A and so on"
            if is_mp4:
                hint = "its index is missing, as when an MP4 is cut short"
            raise invalid(param, f"cannot read this as a recording ({hint})") from None
        self._stream = self._container.streams.best("audio")
        if not self._stream or not self._stream.codec_context:
            raise invalid(param, "the file has no sound track that can be read")
        self.expected_seconds: float = max(self._container.duration or 0, 0) / av.time_base
        """The container's duration, which is often only a guess from the bit rate."""

    def decode(self) -> Iterator[_Block]:
        """Yields the track's blocks, with silence for a late start or a dropout."""
        fills_gaps = self._container.format.name not in _FORMATS_WITH_UNRELIABLE_TIMESTAMPS
        expected_time = (self._container.start_time or 0) / av.time_base
        to_float = av.AudioResampler()
        previous_format = None
        for frame in self._decode_frames():
            if frame is None:
                yield None
                continue
            gap_seconds = (frame.time or expected_time) - expected_time
            if fills_gaps and _MIN_GAP_SECONDS < gap_seconds < _MAX_GAP_SECONDS:
                for num_remaining in range(round(gap_seconds * frame.rate), 0, -frame.rate):
                    yield np.zeros((min(num_remaining, frame.rate), 1), np.float32), frame.rate
                expected_time += gap_seconds
            expected_time += frame.samples / frame.rate

            frame_format = (frame.format.name, frame.layout.name, frame.rate)
            if frame_format != previous_format:
                to_float = av.AudioResampler("flt")
                previous_format = frame_format
            with suppress(av.FFmpegError):
                for converted in to_float.resample(frame):
                    interleaved = np.asarray(converted.to_ndarray(), np.float32)
                    yield interleaved.reshape(converted.samples, -1), frame.rate

    def _decode_frames(self) -> Iterator[Any]:
        """Yields the track's non-empty frames, and None before each packet of any track.

        It skips damaged packets, and stops where demuxing fails.
        """
        with self._container, suppress(av.FFmpegError, OSError, IndexError):
            for packet in self._container.demux():
                yield None
                if packet.stream is not self._stream:
                    continue
                if packet.size > _MAX_PACKET_BYTES:
                    raise invalid(self._param, f"a packet of sound is larger than {_MAX_PACKET_BYTES} bytes")
                with suppress(av.FFmpegError):
                    yield from (frame for frame in packet.decode() if frame.rate and frame.samples)
