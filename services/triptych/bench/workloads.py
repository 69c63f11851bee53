"""Requests, made from a seed before the clock starts. No two are equal, so no cache answers by accident."""

import io
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image, ImageOps

_WORDS = "apple boat chair cloud earth field glass horse house lamp music ocean paper road stone tree water"
_PICTURE_SIZE = (640, 480)


@dataclass(frozen=True)
class Question:
    text: str
    pictures: tuple[bytes, ...]
    low_detail: bool
    output_tokens: int


@dataclass(frozen=True)
class Recording:
    wav: bytes
    seconds: float


Request = Question | Recording


def make_text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=words)) + ". Write a story with these words."


def make_pictures(rng: random.Random, count: int, sources: Sequence[Path]) -> list[bytes]:
    """JPEG files: the sources in turn, or blends of colour, each with a corner of its own."""
    originals = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in sources]
    files = []
    for index in range(count):
        noise = Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3))
        picture = originals[index % len(originals)].copy() if originals else noise.resize(_PICTURE_SIZE)
        picture.paste(noise)
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def make_recordings(rng: random.Random, count: int, sources: Sequence[Path]) -> list[Recording]:
    """WAV files: the sources in turn, each with an inaudible noise of its own throughout."""
    originals = [soundfile.read(path, dtype="float32", always_2d=True) for path in sources]
    noise = np.random.default_rng(rng.getrandbits(64))
    recordings = []
    for index in range(count):
        samples, rate = originals[index % len(originals)]
        marked = np.clip(samples + noise.integers(-1, 2, samples.shape) / 2**15, -1, 1)
        soundfile.write(file := io.BytesIO(), marked, rate, "PCM_16", format="WAV")
        recordings.append(Recording(file.getvalue(), len(samples) / rate))
    return recordings
