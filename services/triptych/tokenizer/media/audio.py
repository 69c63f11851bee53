"""An audio file to mono samples at the model's rate, a block at a time, so that length costs no memory."""

from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NoReturn

import av
import numpy as np
import soundfile

from triptych.core.errors import invalid
from triptych.tokenizer.media.samples import NO_SAMPLES, Resampler, Samples, mix

_BLOCK_SECONDS, _MAX_BLOCK_VALUES = 10, 1 << 21
_RATES = range(1000, 768_001)
_JOINABLE = (b"OggS", b"ID3", b"\xff")
"""libsndfile stops without a word where such files were joined, or at its guess of an MP3's length."""
# None of these names other files. Playlists, and the rest that FFmpeg knows, stay shut.
_CONTAINERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"


class AudioFile:
    """Owns `file`. Like a player, it passes over damaged packets, and reads a file that is cut short."""

    def __init__(self, file: IO[bytes], rate: int, max_seconds: float, param: str) -> None:
        self.expected_seconds = 0.0
        """What the header says, if anything."""
        self._max_seconds, self._param = max_seconds, param
        self._blocks = self._resampled(file, rate)
        self._first = next(self._blocks, None)
        if self._first is None:
            raise invalid(param, "the recording has no samples that can be read")

    def read(self) -> Samples:
        """Empty at the end."""
        first, self._first = self._first, None
        return next(self._blocks, NO_SAMPLES) if first is None else first

    def _resampled(self, file: IO[bytes], rate: int) -> Iterator[Samples]:
        resampler, seconds, held, held_seconds = Resampler(rate), 0.0, [], 0.0
        with file:
            for frames, source_rate in self._decoded(file):
                if source_rate not in _RATES:
                    raise invalid(self._param, f"a sample rate of {source_rate} Hz is not one for speech")
                if not np.isfinite(frames).all():
                    raise invalid(self._param, "the recording has samples that are not finite numbers")
                seconds += len(frames) / source_rate
                self._require_length(seconds)
                held.append(resampler.push(mix(frames.clip(-1e5, 1e5)), source_rate))
                if seconds - held_seconds >= _BLOCK_SECONDS:
                    yield np.concatenate(held)
                    held, held_seconds = [], seconds
        if len(rest := np.concatenate([*held, resampler.flush()])):
            yield rest

    def _decoded(self, file: IO[bytes]) -> Iterator[tuple[Samples, int]]:
        """[frames, channels], and their rate. FFmpeg goes on from wherever libsndfile gives up."""
        done = 0
        if not _rewound(file).read(4).startswith(_JOINABLE):
            with suppress(soundfile.LibsndfileError), soundfile.SoundFile(_rewound(file)) as sound:
                if sound.frames < 2**40:
                    self._expect(sound.frames / sound.samplerate)
                count = min(sound.samplerate, _MAX_BLOCK_VALUES // sound.channels)
                while len(frames := sound.read(count, dtype="float32", always_2d=True)):
                    done += len(frames)
                    yield frames, sound.samplerate
                if done:
                    return
        for frames, rate in self._through_ffmpeg(_rewound(file)):
            if len(frames) > done:
                yield frames[done:], rate
            done = max(done - len(frames), 0)

    def _through_ffmpeg(self, file: IO[bytes]) -> Iterator[tuple[Samples, int]]:
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        try:
            container: Any = av.open(
                _Unnamed(file), "r", None, None, options, metadata_errors="ignore", io_open=_never
            )
        except (av.FFmpegError, OSError, ValueError):
            formats = "WAV, FLAC, MP3, M4A, Ogg, WebM and others"
            raise invalid(self._param, f"cannot read this as a recording ({formats})") from None
        with container:
            if not (stream := container.streams.best("audio")) or not stream.codec_context:
                raise invalid(self._param, "the file has no sound track that can be read")
            # Often only a guess from the bit rate, so it refuses nothing.
            self.expected_seconds = max(container.duration or 0, 0) / av.time_base
            yield from _frames(container, stream)

    def _expect(self, seconds: float) -> None:
        self.expected_seconds = seconds
        self._require_length(seconds)

    def _require_length(self, seconds: float) -> None:
        if seconds > self._max_seconds + 1e-3:
            raise invalid(
                self._param, f"the recording is longer than {self._max_seconds:g} s (--max-audio-seconds)"
            )


def _frames(container: Any, stream: Any) -> Iterator[tuple[Samples, int]]:
    form, converter = None, av.AudioResampler()
    with suppress(av.FFmpegError, OSError, IndexError):
        for packet in container.demux(stream):
            with suppress(av.FFmpegError):
                for frame in packet.decode():
                    if form != (form := (frame.format.name, frame.layout.name, frame.rate)):
                        converter = av.AudioResampler("flt")
                    for floats in converter.resample(frame):
                        yield (
                            np.asarray(floats.to_ndarray(), np.float32).reshape(floats.samples, -1),
                            frame.rate,
                        )


class _Unnamed:
    """So that FFmpeg goes by the contents alone."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _never(*_: Any) -> NoReturn:
    raise PermissionError("a recording may not name another file")


def _rewound(file: IO[bytes]) -> IO[bytes]:
    file.seek(0)
    return file
