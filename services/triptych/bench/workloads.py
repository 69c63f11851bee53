"""Generates a benchmark's requests from a seed, before timing starts.

Every text, image, video and audio file is different, so that no cache is hit by accident.
"""

import io
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image, ImageOps

_WORDS = "apple boat chair cloud earth field glass horse house lamp music ocean paper road stone tree water"
_SYNTHETIC_IMAGE_SIZE = (640, 480)
_NOISE_SIDE = 8
"""Side, in pixels, of the square of noise that makes each image unique."""
_VIDEO_SIZE = (640, 360)
_VIDEO_FPS = 24
_VIDEO_BLEND_PIXELS = 40
_PCM16_SCALE = 2**15


@dataclass(frozen=True)
class ChatRequest:
    """A chat request with one user message. The server must generate exactly `output_len` tokens."""

    prompt: str
    images: tuple[bytes, ...]
    """JPEG files."""
    low_detail: bool
    output_len: int
    video: bytes = b""
    """An MP4 file."""
    num_frames: int | None = None


@dataclass(frozen=True)
class TranscriptionRequest:
    """A request to transcribe one WAV file."""

    wav: bytes
    duration_seconds: float


@dataclass(frozen=True)
class EmbeddingRequest:
    """A request to embed some texts, or one JPEG file."""

    texts: tuple[str, ...] = ()
    image: bytes = b""


Request = ChatRequest | TranscriptionRequest | EmbeddingRequest


def make_prompt(rng: random.Random, num_words: int) -> str:
    """Returns `num_words` random words, followed by an instruction that invites a long answer."""
    words = rng.choices(_WORDS.split(), k=num_words)
    return " ".join(words) + ". Write a story with these words."


def make_texts(rng: random.Random, num_texts: int, median_words: int) -> list[str]:
    """Returns texts of mixed length, as queries and passages are: log-normal, up to six times the median."""
    lengths = [round(median_words * min(rng.lognormvariate(0, 1), 6)) for _ in range(num_texts)]
    return [
        f"{rng.randrange(10**6)} " + " ".join(rng.choices(_WORDS.split(), k=length)) for length in lengths
    ]


def make_images(rng: random.Random, num_images: int, sources: Sequence[Path]) -> list[bytes]:
    """Returns JPEG files, each with its own noise in one corner.

    They cycle through the `sources`. Without sources they are smooth blends of random colors.
    """
    originals = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in sources]
    jpegs = []
    for index in range(num_images):
        pixels = rng.randbytes(_NOISE_SIDE * _NOISE_SIDE * 3)
        noise = Image.frombytes("RGB", (_NOISE_SIDE, _NOISE_SIDE), pixels)
        image = originals[index % len(originals)].copy() if originals else noise.resize(_SYNTHETIC_IMAGE_SIZE)
        image.paste(noise)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=90)
        jpegs.append(buffer.getvalue())
    return jpegs


def make_video(rng: random.Random, seconds: int) -> bytes:
    """Returns an H.264 MP4 that pans across a smooth blend of random colors, so that no frames are equal."""
    width, height = _VIDEO_SIZE
    num_frames = seconds * _VIDEO_FPS
    num_columns = width + num_frames
    noise_size = (num_columns // _VIDEO_BLEND_PIXELS, height // _VIDEO_BLEND_PIXELS)
    noise = Image.frombytes("RGB", noise_size, rng.randbytes(3 * math.prod(noise_size)))
    scene = np.asarray(noise.resize((num_columns, height)))
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream(
            "libx264", _VIDEO_FPS, {"preset": "ultrafast"}, width=width, height=height
        )
        for index in range(num_frames):
            frame = av.VideoFrame.from_ndarray(scene[:, index : index + width].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def make_transcription_requests(
    rng: random.Random, num_requests: int, sources: Sequence[Path]
) -> list[TranscriptionRequest]:
    """Returns requests that cycle through the `sources`, each with its own inaudible noise throughout."""
    originals = [soundfile.read(path, dtype="float32", always_2d=True) for path in sources]
    noise_rng = np.random.default_rng(rng.getrandbits(64))
    requests = []
    for index in range(num_requests):
        samples, sampling_rate = originals[index % len(originals)]
        # Each 16-bit sample changes by -1, 0 or 1.
        noise = noise_rng.integers(-1, 2, samples.shape) / _PCM16_SCALE
        noisy_samples = np.clip(samples + noise, -1, 1)
        buffer = io.BytesIO()
        soundfile.write(buffer, noisy_samples, sampling_rate, subtype="PCM_16", format="WAV")
        duration_seconds = len(samples) / sampling_rate
        requests.append(TranscriptionRequest(buffer.getvalue(), duration_seconds))
    return requests
