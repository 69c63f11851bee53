"""Checks or decodes an image file in a subprocess, which can be killed and has limits on time and memory.

The subprocess reads a pickled job. It writes a pickled `ImageSummary` or `ImageError`, and then any pixels.
"""

import contextlib
import math
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import IO

import psutil
from PIL import Image

from triptych.core.cancellation import raise_if_cancelled
from triptych.tokenizer.media.imaging import decoder
from triptych.tokenizer.media.imaging.colors import row_ranges, strips
from triptych.tokenizer.media.imaging.decoder import ImageSummary
from triptych.tokenizer.media.imaging.files import TOO_SLOW, ImageError
from triptych.tokenizer.media.imaging.header import ImageHeader

_CANCEL_POLL_SECONDS = 0.05
_NICENESS = 10


def check(data: bytes, header: ImageHeader) -> ImageSummary:
    """Runs `decoder.check` in a subprocess."""
    with _run_job(data, header, wants_pixels=False) as (summary, _):
        return summary


def decode(data: bytes, header: ImageHeader) -> Image.Image:
    """Runs `decoder.decode` in a subprocess."""
    with _run_job(data, header, wants_pixels=True) as (summary, pixels):
        width, height = summary.size
        image = Image.new("RGB", summary.size, None)
        for top, bottom in row_ranges(width, height):
            strip = Image.frombytes("RGB", (width, bottom - top), pixels.read(3 * width * (bottom - top)))
            image.paste(strip, (0, top))
        return image


@contextlib.contextmanager
def _run_job(
    data: bytes, header: ImageHeader, *, wants_pixels: bool
) -> Iterator[tuple[ImageSummary, IO[bytes]]]:
    """Yields a subprocess's summary and the rest of its output. Leaving the block ends the subprocess."""
    command = [sys.executable, "-P", "-m", __name__]
    # In a group of its own, it is spared the Ctrl-C after which the server finishes its requests.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as process:
        assert process.stdin and process.stdout
        try:
            pickle.dump((data, header, wants_pixels), process.stdin)
            process.stdin.close()
            output = select.poll()
            output.register(process.stdout, select.POLLIN)
            while not output.poll(1000 * _CANCEL_POLL_SECONDS):
                raise_if_cancelled()
            try:
                result = pickle.load(process.stdout)
            except EOFError:
                raise _exit_error(process.wait()) from None
            if isinstance(result, ImageError):
                raise result
            yield result, process.stdout
        finally:
            process.kill()


def _exit_error(status: int) -> Exception:
    """Returns the error for a subprocess that ended with this status and no answer."""
    if status == -signal.SIGXCPU:
        return ImageError(TOO_SLOW)
    if status in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE):
        return ImageError("the picture is damaged: its decoder crashed")
    return RuntimeError(f"the image decoder's process ended with the status {status}")


def _lower_limit(kind: int, limit: int) -> None:
    _, hard_limit = resource.getrlimit(kind)
    if hard_limit == resource.RLIM_INFINITY or limit < hard_limit:
        resource.setrlimit(kind, (limit, hard_limit))


def _main() -> None:
    """Does one job, in the subprocess."""
    data, header, wants_pixels = pickle.load(sys.stdin.buffer)
    os.nice(_NICENESS)
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_CPU, math.ceil(header.max_seconds))
    memory = psutil.Process().memory_info()
    _lower_limit(resource.RLIMIT_AS, memory.vms - memory.rss + header.decode_bytes)
    output = sys.stdout.buffer
    try:
        if wants_pixels:
            image = decoder.decode(data, header)
            pickle.dump(ImageSummary(image.size), output)
            output.writelines(strip.tobytes() for _, strip in strips(image))
        else:
            pickle.dump(decoder.check(data, header), output)
    except ImageError as error:
        pickle.dump(error, output)
    output.flush()


if __name__ == "__main__":
    _main()
