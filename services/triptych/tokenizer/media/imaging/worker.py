"""Checks or decodes an image file in a subprocess."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from PIL import Image

from triptych.tokenizer.media.imaging import decoder
from triptych.tokenizer.media.imaging.colors import row_ranges, strips
from triptych.tokenizer.media.imaging.decoder import ImageSummary
from triptych.tokenizer.media.imaging.header import ImageHeader
from triptych.tokenizer.media.workers import Limits, run_job


def check(data: bytes, header: ImageHeader) -> ImageSummary:
    """Runs `decoder.check` in a subprocess."""
    with closing(_run("check_job", data, header)) as results:
        summary: ImageSummary = next(results)
        return summary


def decode(data: bytes, header: ImageHeader) -> Image.Image:
    """Runs `decoder.decode` in a subprocess."""
    with closing(_run("decode_job", data, header)) as results:
        width, height = next(results)
        image = Image.new("RGB", (width, height), None)
        for top, bottom in row_ranges(width, height):
            image.paste(Image.frombytes("RGB", (width, bottom - top), next(results)), (0, top))
        return image


def _run(job: str, data: bytes, header: ImageHeader) -> Generator[Any]:
    limits = Limits("picture", header.max_seconds, header.decode_bytes)
    return run_job(f"{__name__}:{job}", (data, header), limits)


def check_job(data: bytes, header: ImageHeader) -> Iterator[ImageSummary]:
    yield decoder.check(data, header)


def decode_job(data: bytes, header: ImageHeader) -> Iterator[tuple[int, int] | bytes]:
    """Yields an image's size, and then the pixels of each strip."""
    image = decoder.decode(data, header)
    yield image.size
    for _, strip in strips(image):
        yield strip.tobytes()
