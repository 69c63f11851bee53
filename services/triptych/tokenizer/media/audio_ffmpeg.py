"""Decodes the audio files that libsndfile cannot, with FFmpeg."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import av
import numpy as np

from triptych.core.errors import invalid
from triptych.core.sizes import MIB
from triptych.tokenizer.media.audio_concatenation import FileSlice
from triptych.tokenizer.media.containers import open_container
from triptych.tokenizer.media.samples import Samples

_MAX_PACKET_BYTES = 32 * MIB
_FFMPEG_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mlp,mov,mp3,mpeg,mpegts,mxf,nut,ogg,rm,"
    "truehd,tta,w64,wav,wv"
)
"""The containers that FFmpeg may open. None of them names other files, as a playlist does."""
_FORMATS_WITH_UNRELIABLE_TIMESTAMPS = ("mpeg", "mpegts")
# A jump in a track's timestamps is filled with silence if its length is between these two.
_MIN_GAP_SECONDS = 0.2
_MAX_GAP_SECONDS = 3600

AudioBlock = tuple[Samples, int] | None
"""[num_samples, num_channels] and their rate in Hz, or None after work that has given no samples."""


class FFmpegDecoder:
    """Decodes the best audio track of a container through PyAV."""

    def __init__(self, file: FileSlice, param: str) -> None:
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

    def decode(self) -> Iterator[AudioBlock]:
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
