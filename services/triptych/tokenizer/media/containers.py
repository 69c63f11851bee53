"""Reads what libsndfile cannot through FFmpeg, which is given the bytes and nothing else."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NoReturn

import av
import numpy as np

from triptych.core.errors import invalid
from triptych.tokenizer.media.samples import Samples

# None of these names other files. Playlists, and the rest that FFmpeg knows, stay shut.
_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,matroska,mlp,mov,mp3,mpeg,mpegts,mxf,nut,ogg,rm,"
    "truehd,tta,w64,wav,wv"
)
_UNRELIABLE_CLOCKS = ("mpeg", "mpegts")
_SHORTEST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 0.2, 3600
_MAX_PARTS = 10_000


class Part:
    """A range of a file as a file. It has no name, so readers go by its contents."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._start, self._size, self._position = file, start, end - start, 0

    def read(self, size: int) -> bytes:
        self._file.seek(self._start + self._position)
        data = self._file.read(max(min(size, self._size - self._position), 0))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = min(max((0, self._position, self._size)[whence] + offset, 0), 2 * self._size)
        return self._position

    def tell(self) -> int:
        return self._position


def split_parts(file: IO[bytes]) -> list[Part]:
    """Leaves out a tag that was put before a container, and parts Ogg files that were joined."""
    size, starts, position, was_first = file.seek(0, os.SEEK_END), [0], 0, True
    if (tag := Part(file, 0, size).read(10)).startswith(b"ID3"):
        end = 10 + sum(byte << 7 * index for index, byte in enumerate(tag[:5:-1]))
        starts = [end if Part(file, end, size).read(4) in (b"RIFF", b"FORM", b"OggS") else 0]
    while (page := Part(file, position, size).read(282)).startswith(b"OggS") and len(page) > 27:
        if page[5] & 2 and not was_first and len(starts) < _MAX_PARTS:
            starts.append(position)
        was_first, position = bool(page[5] & 2), position + 27 + page[26] + sum(page[27:][: page[26]])
    return [Part(file, start, end) for start, end in zip(starts, [*starts[1:], size], strict=True)]


class Container:
    def __init__(self, part: Part, param: str) -> None:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        part.seek(0)
        is_mp4 = part.read(8)[4:] == b"ftyp"
        part.seek(0)
        try:
            self._input: Any = av.open(
                part, "r", None, None, options, metadata_errors="ignore", io_open=_never
            )
        except (av.FFmpegError, OSError, ValueError):
            hint = (
                "its index is missing, as when an MP4 is cut short" if is_mp4 else "WAV, MP3, M4A and so on"
            )
            raise invalid(param, f"cannot read this as a recording ({hint})") from None
        self._stream = self._input.streams.best("audio")
        if not self._stream or not self._stream.codec_context:
            raise invalid(param, "the file has no sound track that can be read")
        self.seconds: float = max(self._input.duration or 0, 0) / av.time_base
        """Often only a guess from the bit rate."""

    def frames(self) -> Iterator[tuple[Samples, int]]:
        """[frames, channels], and their rate. Where the track starts late or drops out, there is silence."""
        form, converter, clock = None, av.AudioResampler(), (self._input.start_time or 0) / av.time_base
        keeps_time = self._input.format.name not in _UNRELIABLE_CLOCKS
        for frame in self._decoded():
            if (
                keeps_time
                and _SHORTEST_GAP_SECONDS < (gap := (frame.time or clock) - clock) < _LONGEST_GAP_SECONDS
            ):
                for left in range(round(gap * frame.rate), 0, -frame.rate):
                    yield np.zeros((min(left, frame.rate), 1), np.float32), frame.rate
                clock += gap
            clock += frame.samples / frame.rate
            if form != (form := (frame.format.name, frame.layout.name, frame.rate)):
                converter = av.AudioResampler("flt")
            with suppress(av.FFmpegError):
                for floats in converter.resample(frame):
                    yield np.asarray(floats.to_ndarray(), np.float32).reshape(floats.samples, -1), frame.rate

    def _decoded(self) -> Iterator[Any]:
        with self._input, suppress(av.FFmpegError, OSError, IndexError):
            for packet in self._input.demux(self._stream):
                with suppress(av.FFmpegError):
                    yield from (frame for frame in packet.decode() if frame.rate and frame.samples)


def _never(*_: Any) -> NoReturn:
    raise PermissionError("a recording may not name another file")
