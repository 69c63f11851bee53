"""The work that a request's images can ask for is bounded, known from headers, and ends at a hang-up."""

import asyncio
import struct
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest
from PIL import Image, ImageFile

from support import image_files
from support.image_files import png_claiming_size, saved
from support.tokenizing import InProcessTokenizer
from triptych.client import image, message
from triptych.core.cancellation import cancel_event
from triptych.core.errors import InvalidRequest
from triptych.core.settings import Settings
from triptych.models.registry import open_family
from triptych.tokenizer.media.imaging import decoder, worker
from triptych.tokenizer.media.imaging.files import ImageError
from triptych.tokenizer.media.imaging.header import read_header
from triptych.tokenizer.media.workers import MediaError
from triptych.v1.inference_pb2 import GenerateRequest

MAX_PIXELS = 128_000_000
NOISE = image_files.noise_image(0, (400, 300))


@pytest.fixture(scope="module")
def tokenizer(tiny_idefics3):
    settings = Settings(str(tiny_idefics3), max_model_len=2000)
    return InProcessTokenizer(open_family(settings), settings)


async def process(tokenizer, *files, text="Why?"):
    request = GenerateRequest(messages=[message("user", *map(image, files), text)])
    return await tokenizer.input_processor.process_generate(request)


@pytest.fixture
def cancelled():
    event = threading.Event()
    event.set()
    token = cancel_event.set(event)
    yield
    cancel_event.reset(token)


def jpeg_with_scans(num_scans, size=(64, 64)):
    """Returns a progressive JPEG that repeats its last scan."""
    jpeg = saved(Image.new("L", size), "JPEG", progressive=True)[:-2]
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") :]
    return jpeg + last_scan * (num_scans - jpeg.count(b"\xff\xda")) + b"\xff\xd9"


async def test_a_requests_pixels_are_limited_before_any_is_decoded(tokenizer):
    with pytest.raises(InvalidRequest, match=r"content\[3\]: .*500 megapixels in all \(--max-request-pixels"):
        await process(tokenizer, *[png_claiming_size(11_300, 11_300)] * 4)


def test_the_default_limit_takes_the_allowed_phone_photos_and_any_allowed_image():
    assert Settings().request_pixel_limit > Settings().media_limit("image") * 4080 * 3072
    assert Settings(max_image_pixels=10**9).request_pixel_limit == 10**9
    assert Settings(max_request_pixels=5).request_pixel_limit == 5


async def test_a_prompt_past_the_context_is_refused_before_its_images_are_decoded(tokenizer):
    damaged = png_claiming_size(4000, 3000)
    with pytest.raises(InvalidRequest, match="maximum context length"):
        await process(tokenizer, damaged, text="one two " * 1500)
    with pytest.raises(InvalidRequest, match=r"content\[0\]: the picture is damaged"):
        await process(tokenizer, damaged)


async def test_a_hang_up_leaves_the_other_images_unread(tokenizer, monkeypatch):
    has_started = threading.Event()
    has_stopped = threading.Event()
    outcomes = []
    real_check = decoder.check

    def check_after_hang_up(data, header):
        has_started.set()
        cancel_event.get().wait(10)
        try:
            outcomes.append(real_check(data, header))
        except asyncio.CancelledError:
            outcomes.append("stopped")
            raise
        finally:
            has_stopped.set()

    monkeypatch.setattr(decoder, "check", check_after_hang_up)
    task = asyncio.create_task(process(tokenizer, *[image_files.noise(0)] * 2))
    await asyncio.to_thread(has_started.wait, 10)
    task.cancel()
    await asyncio.to_thread(has_stopped.wait, 10)
    assert outcomes == ["stopped"]


async def test_an_orientation_after_a_pngs_pixels_reaches_the_layout(tokenizer):
    exif = Image.Exif()
    exif[274] = 6
    wide = image_files.plain("red", (400, 100))
    turned = wide[:-12] + image_files.png_chunk(b"eXIf", exif.tobytes()[6:]) + wide[-12:]
    tall = await process(tokenizer, image_files.plain("red", (100, 400)))
    assert (await process(tokenizer, turned)).prompt.token_ids == tall.prompt.token_ids
    assert (await process(tokenizer, wide)).prompt.token_ids != tall.prompt.token_ids


async def test_an_item_says_what_its_pixels_cost(tokenizer):
    [small] = (await process(tokenizer, saved(Image.new("1", (30, 30))))).media
    [large] = (await process(tokenizer, saved(Image.new("1", (3000, 3000))))).media
    assert large.preprocess_bytes - small.preprocess_bytes > 4 * 3000**2
    assert large.preprocess_seconds > 10 * small.preprocess_seconds


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "ICO", "TIFF", "WEBP", "JPEG2000", "QOI"])
def test_a_header_is_read_without_the_pixels(format, monkeypatch):
    data = saved(image_files.noise_image(0), format)
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    assert read_header(data, MAX_PIXELS).geometry.size == (64, 64)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (png_claiming_size(1, 100_000_000), "1000000 pixels wide or high"),
        (jpeg_with_scans(501), "more than 500 scans"),
        (
            struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, 99, 22)
            + png_claiming_size(20_000, 20_000),
            "128 megapixels",
        ),
    ],
    ids=["sliver", "scans", "icon"],
)
def test_a_header_that_asks_for_too_much_is_refused(data, problem):
    with pytest.raises(ImageError, match=problem):
        read_header(data, MAX_PIXELS)


def test_only_decoders_that_could_stall_the_server_get_a_subprocess():
    costly = [
        saved(NOISE, "JPEG2000"),
        saved(NOISE.point(lambda _: 0), "QOI"),
        jpeg_with_scans(99, (2000, 999)),
    ]
    assert all(read_header(data, MAX_PIXELS).needs_subprocess for data in costly)
    ordinary = [saved(NOISE, format, progressive=True) for format in ("JPEG", "PNG", "WEBP", "TIFF")]
    assert not any(read_header(data, MAX_PIXELS).needs_subprocess for data in ordinary)


def test_a_subprocess_gives_the_same_pixels_and_keeps_to_its_memory():
    data = saved(image_files.noise_image(0, (900, 700)), "BMP")
    header = read_header(data, MAX_PIXELS)
    pixels = worker.decode(data, replace(header, decode_bytes=2**28))
    assert pixels.tobytes() == decoder.decode(data, header).tobytes()
    data = png_claiming_size(11_000, 11_000)
    with pytest.raises(MediaError, match="more memory"):
        worker.check(data, replace(read_header(data, MAX_PIXELS), decode_bytes=2**27))


def test_a_hang_up_ends_the_subprocess(request):
    data = saved(NOISE, "JPEG2000")[:2000]
    header = read_header(data, MAX_PIXELS)
    children = psutil.Process().children()
    request.getfixturevalue("cancelled")
    with pytest.raises(asyncio.CancelledError):
        worker.check(data, header)
    assert psutil.Process().children() == children


def test_decoding_on_a_thread_is_given_up_at_its_time_limit(monkeypatch):
    monkeypatch.setattr("triptych.tokenizer.media.imaging.header._MAX_DECODE_SECONDS", -1)
    data = saved(NOISE)
    with pytest.raises(ImageError, match="far longer to decode"):
        decoder.check(data, read_header(data, MAX_PIXELS))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP"])
@pytest.mark.parametrize("num_missing_bytes", [40, 20_000])
def test_the_check_refuses_a_truncated_file(format, num_missing_bytes):
    data = saved(NOISE, format)[:-num_missing_bytes]
    with pytest.raises(ImageError, match="damaged"):
        decoder.check(data, read_header(data, MAX_PIXELS))


MEASURE_MEMORY = """
import sys, threading, psutil
from triptych.cli.service_runner import _tune_malloc
from triptych.tokenizer.media.imaging import decoder, header

def peak_bytes():
    return next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)

_tune_malloc()
data = sys.stdin.buffer.read()
estimate = header.read_header(data, 10**8)
before = psutil.Process().memory_info().rss
for function in (decoder.check, decoder.decode):
    thread = threading.Thread(target=function, args=(data, estimate))
    thread.start()
    thread.join()
    print(peak_bytes() - before)
print(psutil.Process().memory_info().rss - before)
"""


def test_a_large_palette_image_takes_one_copy_in_rgb_and_gives_it_back():
    num_pixels = 8000**2
    data = saved(Image.new("P", (8000, 8000)), transparency=0, bits=1)
    command = [sys.executable, "-c", MEASURE_MEMORY]
    output = subprocess.run(command, input=data, capture_output=True, check=True).stdout
    check_bytes, decode_bytes, kept_bytes = map(int, output.split())
    assert num_pixels < check_bytes < 1.5 * num_pixels
    assert 5 * num_pixels < decode_bytes < 5.5 * num_pixels < read_header(data, MAX_PIXELS).decode_bytes
    assert kept_bytes < num_pixels / 2
