"""Whatever a viewer shows, the model sees."""

import base64
import io
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from support import pictures
from support.pictures import saved
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.media.images import read_image
from triptych.tokenizer.media.sources import file_bytes
from triptych.v1 import content_pb2

WHITE = (255, 255, 255)
RAMP = np.arange(256).reshape(16, 16)


def read(data):
    return read_image(data, "content[2]", 128_000_000)


def scene():
    """A block of colour in each quarter, so that any turn or swap of channels shows."""
    colours = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [240, 240, 240]]], np.uint8)
    return Image.fromarray(colours.repeat(32, 0).repeat(48, 1))


def assert_looks_like(pixels, expected):
    assert (pixels.mode, pixels.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(pixels, int) - np.asarray(expected.convert("RGB"))).mean() < 4


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def keyed_png(depth, colour_type, pixel, key):
    header = chunk(b"IHDR", struct.pack(">IIBB3x", 1, 1, depth, colour_type))
    body = chunk(b"tRNS", key) + chunk(b"IDAT", zlib.compress(b"\0" + pixel)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + body


def with_chunk(png, new):
    return png[:33] + new + png[33:]


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *[(each, "RGB") for each in ("WEBP", "AVIF", "HEIF", "BMP", "JPEG2000", "PPM", "PCX", "QOI", "MPO")],
        *[("JPEG", each) for each in ("RGB", "L", "CMYK")],
        *[("PNG", each) for each in ("1", "L", "LA", "RGBA")],
        *[("TIFF", each) for each in ("1", "RGBA", "CMYK", "LAB")],
        ("GIF", "RGB"),
    ],
)
def test_formats_and_modes(format, mode):
    image = scene().convert(mode)
    assert_looks_like(read(saved(image, format)), image if mode in ("1", "L", "LA") else scene())


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_photograph_is_turned_once(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(scene(), "PNG", exif=exif))))
    assert_looks_like(read(saved(scene(), format, exif=exif.tobytes())), expected)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_transparent_noise_is_white(format):
    (image := pictures.noise_image(0)).putalpha(0)
    assert_looks_like(read(saved(image, format)), Image.new("RGB", image.size, WHITE))


@pytest.mark.parametrize(
    "data",
    [
        saved(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3)),
        saved(Image.new("L", (2, 2), 7), transparency=7),
        saved(Image.new("I;16", (2, 2), 700), transparency=700),
        saved(Image.new("P", (2, 2)), transparency=0),
        saved(Image.new("P", (2, 2)), "GIF", transparency=0),
        keyed_png(2, 0, b"\x55", b"\0\1"),
        keyed_png(4, 0, b"\x55", b"\0\5"),
        keyed_png(16, 2, b"\x12\x34" * 3, b"\x12\x34" * 3),
    ],
    ids=["rgb", "grey", "deep", "palette", "gif", "2-bit", "4-bit", "48-bit"],
)
def test_a_transparent_colour_is_white(data):
    assert read(data).getpixel((0, 0)) == WHITE


@pytest.mark.parametrize(
    ("values", "format"),
    [
        ((RAMP * 257).astype("<u2"), "PNG"),
        ((RAMP * 257).astype(">u2"), "TIFF"),
        ((RAMP * 257).astype("<u2"), "PPM"),
        ((RAMP * 10_000).astype("<i4"), "TIFF"),
        ((RAMP / 255).astype("<f4"), "TIFF"),
    ],
)
def test_deep_grey_is_scaled(values, format):
    assert np.array_equal(read(saved(Image.fromarray(values), format)).getchannel("G"), RAMP)


def test_a_colour_profile_is_applied_and_a_damaged_one_passed_over():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    reversed_channels = Image.merge("RGB", scene().split()[::-1])
    for format in ("PNG", "JPEG", "WEBP", "TIFF", "HEIF"):
        assert_looks_like(read(saved(reversed_channels, format, icc_profile=swapped)), scene())
    assert_looks_like(read(saved(scene(), icc_profile=profile[:90])), scene())


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_the_first_frame_or_page_is_shown(format):
    blank = Image.new("RGB", scene().size)
    assert_looks_like(read(saved(scene(), format, save_all=True, append_images=[blank])), scene())


@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [((204, 98), 1, (200, 208)), ((200, 400), 1, (400, 100)), ((200, 100), 6, (200, 200))],
)
def test_a_fax_gets_square_pixels(dpi, orientation, size):
    fax = saved(
        Image.new("1", (200, 100)), "TIFF", compression="group4", dpi=dpi, tiffinfo={274: orientation}
    )
    assert read(fax).size == size


@pytest.mark.parametrize(
    "data",
    [
        saved(scene(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fjunk"),
        saved(scene(), "JPEG")[:-2],
        saved(scene(), "JPEG", progressive=True) + b"the video of a motion photo",
        saved(scene())[:-12],
        with_chunk(saved(scene()), chunk(b"pHYs", bytes(9))[:-1] + b"?"),
        with_chunk(saved(scene()), chunk(b"zTXt", b"notes\0\0" + zlib.compress(bytes(20 << 20)))),
    ],
    ids=["exif", "no-end", "trailer", "no-iend", "checksum", "long-text"],
)
def test_damage_that_leaves_every_pixel_is_passed_over(data):
    assert_looks_like(read(data), scene())


def png_claiming(width, height):
    data = pictures.plain("red")
    return data[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29]) + data[33:]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "PostScript"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (saved(pictures.noise_image(0), "JPEG")[:1500], "damaged"),
        (pictures.noise(0)[:1500], "damaged"),
        (png_claiming(16_000, 8_001), "128 megapixels"),
        (png_claiming(2**30, 2**30), "128 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_refused_by_its_path(data, problem):
    with pytest.raises(InvalidRequest, match=rf"^content\[2\]: .*{problem}"):
        read(data)


FILE = pictures.noise(0, (9, 9)) + b"\xfb\xff"
BASE64, HEADER = base64.b64encode(FILE).decode(), "data:image/png;base64,"


@pytest.mark.parametrize(
    "url",
    [
        HEADER + BASE64.rstrip("="),
        HEADER + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        HEADER + base64.urlsafe_b64encode(FILE).decode(),
        HEADER + quote(BASE64, safe=""),
        HEADER + str(BASE64.encode()),
        HEADER + HEADER + BASE64,
        f' DATA:image/jpg;charset=utf-8;name="a,b.png";BASE64, {BASE64}\n',
        "data:;base64," + BASE64,
        "data:image/png," + BASE64,
        "data:image/png;name=a,b.png;base64," + BASE64,
        "image/png;base64," + BASE64,
        HEADER + BASE64.replace("+", " "),
        "data:image/png," + quote(FILE),
        BASE64,
    ],
    ids=range(14),
)
def test_spellings_of_a_data_url(url):
    assert file_bytes(content_pb2.Image(url=url), "part") == FILE


@pytest.mark.parametrize("url", ["file:///tmp/a.png", "/tmp/a.png", "C:\\a.png", "ftp://host/a.png"])
def test_no_local_file_is_read(url):
    with pytest.raises(InvalidRequest, match="files are not read"):
        file_bytes(content_pb2.Image(url=url), "part")
