"""An image file decodes to the pixels that a viewer shows, or is refused with the reason."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageOps

from support import image_files
from support.image_files import png_chunk, png_claiming_size, saved, writing
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.media.images import decode_image

ORIENTATION_TAG = 274
WHITE = (255, 255, 255)
RAMP = np.arange(256).reshape(16, 16)


def decode(data):
    return decode_image(data, param="content[2]", max_pixels=128_000_000)


def scene():
    """A block of color in each quarter, so that any rotation or swap of channels shows."""
    colors = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [240, 240, 240]]], np.uint8)
    return Image.fromarray(colors.repeat(32, 0).repeat(48, 1))


def assert_looks_like(pixels, expected):
    assert pixels.mode == "RGB"
    assert pixels.size == expected.size
    assert np.abs(np.asarray(pixels, int) - np.asarray(expected.convert("RGB"))).mean() < 4


def png_with_transparent_color(depth, color_type, pixel, key):
    header = png_chunk(b"IHDR", struct.pack(">IIBB3x", 1, 1, depth, color_type))
    body = (
        png_chunk(b"tRNS", key) + png_chunk(b"IDAT", zlib.compress(b"\0" + pixel)) + png_chunk(b"IEND", b"")
    )
    return b"\x89PNG\r\n\x1a\n" + header + body


def insert_chunk(png, new):
    return png[:33] + new + png[33:]


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *[(name, "RGB") for name in ("WEBP", "AVIF", "HEIF", "BMP", "JPEG2000", "PPM", "PCX", "QOI", "MPO")],
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("1", "L", "LA", "RGBA")],
        *[("TIFF", mode) for mode in ("1", "RGBA", "CMYK", "LAB")],
        ("GIF", "RGB"),
    ],
)
def test_formats_and_modes(format, mode):
    image = scene().convert(mode)
    expected = image if mode in ("1", "L", "LA") else scene()
    assert_looks_like(decode(saved(image, format)), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_the_exif_orientation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(scene(), "PNG", exif=exif))))
    assert_looks_like(decode(saved(scene(), format, exif=exif.tobytes())), expected)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_transparent_noise_is_white(format):
    image = image_files.noise_image(0)
    image.putalpha(0)
    assert_looks_like(decode(saved(image, format)), Image.new("RGB", image.size, WHITE))


@pytest.mark.parametrize(
    "data",
    [
        saved(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3)),
        saved(Image.new("L", (2, 2), 7), transparency=7),
        saved(Image.new("I;16", (2, 2), 700), transparency=700),
        saved(Image.new("P", (2, 2)), transparency=0),
        saved(Image.new("P", (2, 2)), "GIF", transparency=0),
        png_with_transparent_color(2, 0, b"\x55", b"\0\1"),
        png_with_transparent_color(4, 0, b"\x55", b"\0\5"),
        png_with_transparent_color(16, 2, b"\x12\x34" * 3, b"\x12\x34" * 3),
    ],
    ids=["rgb", "gray", "deep", "palette", "gif", "2-bit", "4-bit", "48-bit"],
)
def test_a_transparent_color_is_white(data):
    assert decode(data).getpixel((0, 0)) == WHITE


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "TIFF")]
)
@pytest.mark.parametrize("color", ["white", "#f0f0f0"])
def test_white_writing_is_on_black(mode, format, color):
    pixels = decode(saved(writing(color, mode=mode), format))
    assert pixels.getpixel((0, 0)) == (0, 0, 0)
    assert pixels.convert("L").getextrema()[1] >= 240


def test_small_white_writing_on_a_large_ground_or_beside_a_logo_is_on_black():
    assert decode(saved(writing("white", (2500, 1500)))).getpixel((0, 0)) == (0, 0, 0)
    logo = writing("white")
    ImageDraw.Draw(logo).circle((160, 30), 25, fill="red")
    assert decode(saved(logo)).getpixel((0, 0)) == (0, 0, 0)


def test_white_and_black_writing_together_are_on_gray():
    both = writing("white", (400, 60))
    both.paste(writing("black"), (200, 0))
    assert decode(saved(both)).getpixel((0, 0)) == (128, 128, 128)


def window_with_text():
    window = Image.new("RGBA", (300, 300))
    ImageDraw.Draw(window).rounded_rectangle((0, 0, 299, 299), 12, fill="white")
    ImageDraw.Draw(window).text((20, 20), "File Edit View Help\n" * 8, fill="black", font_size=20)
    return window


def shape_with_white_fringe():
    shape = Image.new("RGBA", (100, 100))
    ImageDraw.Draw(shape).circle((50, 50), 40, fill="blue", outline="white")
    return shape


@pytest.mark.parametrize(
    "image",
    [
        *map(writing, ("black", "red", "yellow", "silver")),
        writing("white", stroke_width=2, stroke_fill="black"),
        window_with_text(),
        shape_with_white_fringe(),
    ],
    ids=["black", "red", "yellow", "silver", "outlined", "window", "fringe"],
)
def test_what_shows_on_white_stays_on_white(image):
    assert decode(saved(image)).getpixel((0, 0)) == WHITE


@pytest.mark.parametrize("mode", ["P", "L", "1", "RGB", "RGBA", "I;16"])
def test_converting_by_palette_or_in_strips_is_exact(mode, monkeypatch):
    monkeypatch.setattr("triptych.tokenizer.media.imaging.colors._STRIP_PIXELS", 200)
    image = image_files.noise_image(0).convert("RGBA" if mode == "I;16" else mode)
    stored = image
    if mode == "RGBA":
        image.putalpha(image.getchannel("G"))
    if mode == "I;16":
        image = image.convert("L")
        stored = Image.fromarray(np.asarray(image, np.uint16) * 257)
    expected = Image.new("RGB", image.size, WHITE)
    colors = image.convert("RGB").point(lambda level: round(255 * (level / 255) ** (1 / 2.2)))
    expected.paste(colors, mask=image if mode == "RGBA" else None)
    linear = insert_chunk(saved(stored), png_chunk(b"gAMA", struct.pack(">I", 100_000)))
    assert decode(linear).tobytes() == expected.tobytes()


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
def test_deep_gray_is_scaled(values, format):
    assert np.array_equal(decode(saved(Image.fromarray(values), format)).getchannel("G"), RAMP)


def test_a_color_profile_is_applied_and_a_damaged_one_ignored():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"swap").replace(b"bXYZ", b"rXYZ").replace(b"swap", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    reversed_channels = Image.merge("RGB", scene().split()[::-1])
    for format in ("PNG", "JPEG", "WEBP", "TIFF", "HEIF"):
        assert_looks_like(decode(saved(reversed_channels, format, icc_profile=swapped)), scene())
    assert_looks_like(decode(saved(scene(), icc_profile=profile[:90])), scene())


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_the_first_frame_or_page_is_shown(format):
    blank = Image.new("RGB", scene().size)
    assert_looks_like(decode(saved(scene(), format, save_all=True, append_images=[blank])), scene())


@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [((204, 98), 1, (200, 208)), ((200, 400), 1, (400, 100)), ((200, 100), 6, (200, 200))],
)
def test_a_fax_gets_square_pixels(dpi, orientation, size):
    fax = saved(
        Image.new("1", (200, 100)),
        "TIFF",
        compression="group4",
        dpi=dpi,
        tiffinfo={ORIENTATION_TAG: orientation},
    )
    assert decode(fax).size == size


@pytest.mark.parametrize(
    "data",
    [
        saved(scene(), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fjunk"),
        saved(scene(), "JPEG")[:-2],
        saved(scene(), "JPEG", progressive=True) + b"the video of a motion photo",
        saved(scene())[:-12],
        insert_chunk(saved(scene()), png_chunk(b"pHYs", bytes(9))[:-1] + b"?"),
        insert_chunk(saved(scene()), png_chunk(b"zTXt", b"notes\0\0" + zlib.compress(bytes(20 << 20)))),
    ],
    ids=["exif", "no-end", "trailer", "no-iend", "checksum", "long-text"],
)
def test_damage_that_leaves_every_pixel_is_ignored(data):
    assert_looks_like(decode(data), scene())


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "PostScript"),
        (b'<?xml version="1.0"?><svg/>', "SVG"),
        (saved(image_files.noise_image(0), "JPEG")[:1500], "damaged"),
        (image_files.noise(0)[:1500], "damaged"),
        (png_claiming_size(16_000, 8_001), "128 megapixels"),
        (png_claiming_size(2**30, 2**30), "128 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_param(data, problem):
    with pytest.raises(InvalidRequest, match=rf"^content\[2\]: .*{problem}"):
        decode(data)
