"""The TIFF, PSD and BMP variants that Pillow refuses or misreads, and the cache keys of corrected files."""

import hashlib
import io
import itertools
import random

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from support import image_variants as variants
from support.image_files import png_chunk, saved
from support.image_variants import bmp, icon, png, psd, tiff
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.media.images import ImageFile, decode_image
from triptych.tokenizer.media.keys import MediaKeys

Y, X = np.mgrid[:19, :21]
COLORS = np.dstack([X / 20, Y / 18, (X // 4 + Y // 4) % 2 * 0.6])
GRAYS = COLORS[..., :1]
ALPHA = 0.3 + 0.7 * (X + Y)[..., None] / 38
INKS = np.dstack([1 - COLORS, 0 * GRAYS])
SQUARE = ((abs(X - 10) < 5) & (abs(Y - 9) < 5))[..., None].astype(float)


def stored(levels, dtype="u1"):
    """Returns levels from 0 to 1 as samples of a type."""
    if np.dtype(dtype).kind == "f":
        return levels.astype(dtype)
    return np.round(levels * np.iinfo(dtype).max).astype(dtype)


def with_alpha(levels, alpha=ALPHA):
    return np.dstack([levels, alpha])


def on_white(levels, alpha=ALPHA):
    return levels * alpha + 1 - alpha


def decode(data):
    return decode_image(data, "content[0]", max_pixels=10**6)


def assert_shows(data, levels, tolerance=2):
    pixels = np.asarray(decode(data))
    assert pixels.shape[:2] == levels.shape[:2]
    assert np.abs(pixels - 255 * levels).max() <= tolerance


def bit_fields(levels, masks, dtype):
    words = np.zeros(levels.shape[:2], np.int64)
    for channel, mask in zip(levels.transpose(2, 0, 1), masks, strict=False):
        lowest_bit = mask & -mask
        words |= np.round(channel * (mask // lowest_bit)).astype(np.int64) * lowest_bit
    return words.astype(dtype)


TIFF_KINDS = {
    "rgb": (COLORS, variants.RGB, None, COLORS),
    "rgba": (with_alpha(COLORS), variants.RGB, variants.STRAIGHT, on_white(COLORS)),
    "premultiplied": (with_alpha(COLORS * ALPHA), variants.RGB, variants.PREMULTIPLIED, on_white(COLORS)),
    "unspecified extra": (with_alpha(COLORS), variants.RGB, 0, COLORS),
    "gray": (GRAYS, variants.GRAY, None, GRAYS),
    "white is zero": (1 - GRAYS, variants.WHITE_IS_ZERO, None, GRAYS),
    "gray alpha": (with_alpha(GRAYS), variants.GRAY, variants.STRAIGHT, on_white(GRAYS)),
    "gray premultiplied": (with_alpha(GRAYS * ALPHA), variants.GRAY, variants.PREMULTIPLIED, on_white(GRAYS)),
    "cmyk": (INKS, variants.CMYK, None, COLORS),
    "cmyk alpha": (with_alpha(INKS), variants.CMYK, variants.STRAIGHT, on_white(COLORS)),
}


@pytest.mark.parametrize("kind", TIFF_KINDS)
def test_tiff_of_any_type_and_layout(kind, monkeypatch):
    monkeypatch.setattr("triptych.tokenizer.media.imaging.tiff._BATCH_BYTES", 1000)
    levels, photometric, extra, expected = TIFF_KINDS[kind]
    rng = random.Random(0)
    dtypes = ["u1", "u2", "u4", "i1", "i2", "f2", "f4", "f8"]
    for dtype, planar, order, deflate in itertools.product(dtypes, (False, True), "<>", (False, True)):
        options = {"planar": planar, "order": order, "deflate": deflate, "tile": rng.choice([0, 16])}
        # A signed byte has 7 bits, and Pillow rounds down at each step of undoing premultiplied alpha.
        tolerance = 3 if dtype == "i1" or kind == "premultiplied" else 2
        assert_shows(tiff(stored(levels, dtype), photometric, extra=extra, **options), expected, tolerance)


@pytest.mark.parametrize(
    ("data", "codec"),
    [
        (tiff(stored(COLORS, "u2"), variants.RGB, planar=True), "tiff"),
        (tiff(stored(COLORS, "u2"), variants.RGB, planar=True, order=">", deflate=True), "tiff"),
        (psd(stored(COLORS, "u2"), variants.PSD_RGB), "psd"),
        (psd(stored(COLORS, "u2"), variants.PSD_RGB, packbits=True), "psd"),
        (bmp(bit_fields(COLORS, (0xF00, 0xF0, 0xF), "<u2"), masks=(0xF00, 0xF0, 0xF, 0)), "bmp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ffmpeg_reads_the_same_pixels(data, codec):
    [frame] = av.CodecContext.create(codec, "r").decode(av.Packet(data))
    # FFmpeg widens 4 bits to 8 with zeros.
    assert_shows(data, frame.to_ndarray(format="rgb24") / 255, tolerance=15 if codec == "bmp" else 2)


@pytest.mark.parametrize("compression", ["raw", "packbits", "lzw", "deflate"])
def test_gray_with_alpha_as_ffmpeg_writes_it(compression):
    height, width = X.shape
    frame = av.VideoFrame(width, height, "ya16le")
    rows = np.zeros((height, frame.planes[0].line_size // 2), "<u2")
    rows[:, : 2 * width] = stored(with_alpha(GRAYS), "u2").reshape(height, -1)
    frame.planes[0].update(rows.tobytes())
    encoder = av.CodecContext.create("tiff", "w")
    encoder.width, encoder.height, encoder.pix_fmt = width, height, "ya16le"
    encoder.options = {"compression_algo": compression}
    [packet] = encoder.encode(frame) + encoder.encode(None)
    assert_shows(bytes(packet), on_white(GRAYS))


@pytest.mark.parametrize(("mode", "photometric"), [("YCbCr", variants.YCBCR), ("LAB", variants.LAB)])
def test_planar_tiff_in_other_color_spaces(mode, photometric):
    image = Image.fromarray(stored(COLORS)).convert(mode)
    samples = np.frombuffer(image.tobytes(), np.uint8).reshape(COLORS.shape)
    data = tiff(samples, photometric, planar=True, tags={530: [1, 1]})
    assert_shows(data, np.asarray(image.convert("RGB")) / 255)


def test_a_planar_fax_and_a_planar_palette():
    packed = np.packbits(SQUARE.astype(np.uint8), axis=1)
    tags = {256: [21], 258: [1]}
    assert_shows(tiff(packed, variants.WHITE_IS_ZERO, planar=True, tags=tags), 1 - SQUARE)
    red_and_blue = {320: [65535, 0, 0, 0, 0, 65535]}
    expected = np.dstack([1 - SQUARE, 0 * SQUARE, SQUARE])
    assert_shows(tiff(packed, variants.PALETTE, planar=True, tags=tags | red_and_blue), expected)


def test_floats_are_stretched_if_they_are_measurements_and_clipped_if_they_are_highlights():
    assert_shows(tiff(stored(255 * COLORS, "f4"), variants.RGB), COLORS)
    with_sun = COLORS.copy()
    with_sun[0, 0] = 1000
    assert_shows(tiff(stored(with_sun, "f4"), variants.RGB), with_sun.clip(0, 1))


@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_a_tiff_of_floats_is_turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = ImageOps.exif_transpose(
        Image.open(io.BytesIO(saved(Image.fromarray(stored(COLORS)), exif=exif)))
    )
    assert_shows(
        tiff(stored(COLORS, "f4"), variants.RGB, tags={274: [orientation]}), np.asarray(expected) / 255
    )


@pytest.mark.parametrize("packbits", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    ("levels", "color_mode", "options", "expected"),
    [
        (COLORS, variants.PSD_RGB, {}, COLORS),
        (1 - INKS, variants.PSD_CMYK, {}, COLORS),
        (with_alpha(GRAYS), variants.PSD_GRAY, {"num_layers": -1}, on_white(GRAYS)),
        (with_alpha(COLORS), variants.PSD_RGB, {"num_layers": -1}, on_white(COLORS)),
        (with_alpha(on_white(COLORS)), variants.PSD_RGB, {"num_layers": -1}, on_white(COLORS)),
        (with_alpha(COLORS, SQUARE), variants.PSD_RGB, {"num_layers": 2}, COLORS),
        (with_alpha(COLORS, SQUARE), variants.PSD_RGB, {"resources": {1053: b"\0\0\0\3"}}, COLORS),
        (np.dstack([COLORS, SQUARE, SQUARE]), variants.PSD_RGB, {"num_layers": 2}, COLORS),
    ],
    ids=["rgb", "cmyk", "gray alpha", "straight", "blended", "selection", "flat selection", "two selections"],
)
def test_psd(levels, color_mode, options, expected, dtype, packbits):
    assert_shows(psd(stored(levels, dtype), color_mode, packbits=packbits, **options), expected)


def test_psd_of_1_and_of_32_bits():
    assert_shows(psd(SQUARE.astype(np.uint8), variants.PSD_BITMAP), 1 - SQUARE)
    assert_shows(psd(stored(SQUARE * 0.5, "f4"), variants.PSD_GRAY), (SQUARE * 0.5) ** (1 / 2.2))


@pytest.mark.parametrize("top_down", [False, True])
@pytest.mark.parametrize(
    ("masks", "dtype", "tolerance"),
    [
        ((0x3FF00000, 0xFFC00, 0x3FF, 0), "<u4", 2),
        ((0xFF, 0xFF00, 0xFF0000, 0), "<u4", 2),
        ((0xFF00, 0xFF0000, 0xFF000000, 0xFF), "<u4", 2),
        ((0x1F, 0x7E0, 0xF800, 0), "<u2", 6),
        ((0xF00, 0xF0, 0xF, 0xF000), "<u2", 10),
        ((0x7C00, 0x3E0, 0x1F, 0x8000), "<u2", 6),
    ],
)
def test_bmp_bit_fields(masks, dtype, tolerance, top_down):
    levels = with_alpha(COLORS, SQUARE) if masks[3] else COLORS
    data = bmp(bit_fields(levels, masks, dtype), masks=masks, top_down=top_down)
    assert_shows(data, on_white(COLORS, SQUARE) if masks[3] else COLORS, tolerance)


BGRA = (0xFF0000, 0xFF00, 0xFF, 0xFF000000)
ARGB_1555 = (0x7C00, 0x3E0, 0x1F, 0x8000)
INDICES = SQUARE.astype(np.uint8)
BMP_WITH_UNUSED_ALPHA = bmp(bit_fields(COLORS, BGRA, "<u4"), masks=BGRA)
BMP_OF_TWO_GRAYS = bmp(INDICES[..., 0], palette=b"\0\0\0\0\xff\xff\xff\0")
PALETTE_PNG = png(INDICES, 3, png_chunk(b"PLTE", b"\0\xff\0\xff\0\0"), png_chunk(b"tRNS", b"\0"))


def test_other_files_that_pillow_misreads():
    assert_shows(BMP_WITH_UNUSED_ALPHA, COLORS)
    assert_shows(BMP_OF_TWO_GRAYS, SQUARE)
    assert_shows(icon(PALETTE_PNG), on_white(np.array([1, 0, 0]), SQUARE))


def twelve_bit_jpeg():
    return saved(Image.new("RGB", (8, 8)), "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c")


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (tiff(stored(np.dstack([COLORS, COLORS]), "u2"), variants.GRAY), "TIFF with 6 channels"),
        (tiff(stored(GRAYS, "u2"), 32803), "photometric interpretation 32803"),
        (tiff(stored(COLORS, "f4"), variants.RGB, tags={259: [34887]}), "compression 34887"),
        (tiff(stored(COLORS), variants.YCBCR, tags={530: [2, 2]}), "subsampled YCbCr"),
        (tiff(stored(COLORS, "f4"), variants.RGB, tags={257: [90]}), "damaged: some of its strips"),
        (tiff(stored(COLORS, "f4"), variants.RGB, tags={256: [60_000], 257: [60_000]}), "1 megapixels"),
        (tiff(stored(COLORS, "f4"), variants.RGB, tile=32, tags={322: [65520], 323: [65520]}), "more memory"),
        (psd(stored(COLORS), variants.PSD_MULTICHANNEL), "multichannel PSD"),
        (
            psd(stored(COLORS), variants.PSD_RGB, num_layers=1, resources={1057: b"\0\0\0\1\0"}),
            "Maximize Compatibility",
        ),
        (psd(stored(COLORS, "u2"), variants.PSD_RGB)[:-50], "damaged"),
        (bmp(np.zeros((9, 9), "<u2"), masks=(0xF, 0xF0, 0xF00, 0))[:-9], "damaged"),
        (tiff(stored(COLORS), variants.RGB, tags={273: [8] * 300_000}), "tag with more than 262144 values"),
        (tiff(stored(COLORS), variants.RGB, tags={259: [50001]}), "compression webp"),
        (twelve_bit_jpeg(), "JPEG with more than 8 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_rightly_is_refused_by_name(data, problem):
    with pytest.raises(InvalidRequest, match=problem):
        decode(data)


UNCHANGED_FILES = {
    "palette png": PALETTE_PNG,
    "translucent png": png(stored(with_alpha(COLORS)), 6),
    "black shape": png(stored(with_alpha(0 * GRAYS, SQUARE)), 4),
    "linear png": png(stored(COLORS), 2, png_chunk(b"gAMA", (100_000).to_bytes(4))),
    "16-bit tiff": tiff(stored(COLORS, "u2"), variants.RGB),
    "8-bit planar tiff": tiff(stored(COLORS), variants.RGB, planar=True),
    "compressed planar tiff": tiff(stored(COLORS, "u2"), variants.RGB, planar=True, deflate=True),
    "float gray tiff": tiff(stored(GRAYS * 7, "f4"), variants.GRAY),
    "straight psd": psd(stored(with_alpha(COLORS)), variants.PSD_RGB, num_layers=-1),
    "raw psd with selections": psd(
        stored(np.dstack([COLORS, SQUARE, SQUARE])), variants.PSD_RGB, num_layers=2
    ),
    "opaque 16-bit bmp": bmp(bit_fields(COLORS, ARGB_1555, "<u2"), masks=ARGB_1555),
}
CORRECTED_FILES = {
    "white shape": png(stored(with_alpha(1 + 0 * GRAYS, SQUARE)), 4),
    "16-bit planar tiff": tiff(stored(COLORS, "u2"), variants.RGB, planar=True),
    "big-endian float tiff": tiff(stored(GRAYS, "f4"), variants.GRAY, order=">", deflate=True),
    "psd with a selection": psd(stored(with_alpha(COLORS, SQUARE)), variants.PSD_RGB, num_layers=2),
    "blended psd": psd(stored(with_alpha(on_white(COLORS))), variants.PSD_RGB, num_layers=-1),
    "cmyk psd with alpha": psd(stored(with_alpha(1 - INKS)), variants.PSD_CMYK, num_layers=-1),
    "16-bit bmp with alpha": bmp(bit_fields(with_alpha(COLORS, SQUARE), ARGB_1555, "<u2"), masks=ARGB_1555),
    "bmp with unused alpha": BMP_WITH_UNUSED_ALPHA,
    "bmp of two grays": BMP_OF_TWO_GRAYS,
    "icon": icon(PALETTE_PNG),
}
# The start of each file's key and of its pixels' SHA-256, as commit 256977c computed them.
RELEASED = {
    "palette png": ("e1848a3798514bcb", "6c44e31d418eb680"),
    "translucent png": ("abfba83e10010ee0", "7630d4b8530798c2"),
    "black shape": ("b3e41547e6305d22", "8788c2f617c5d828"),
    "linear png": ("5479a99859567498", "90914eb7499c1bf7"),
    "16-bit tiff": ("ab734e287df4e9a0", "52ba0a6019cac5b7"),
    "8-bit planar tiff": ("4271528f82153ec1", "af3121e54f6eabcf"),
    "compressed planar tiff": ("e888e4c31f1e13d8", "52ba0a6019cac5b7"),
    "float gray tiff": ("3214bf3199c3efab", "d999e0acb342f2fc"),
    "straight psd": ("477b9de31a95529a", "7630d4b8530798c2"),
    "raw psd with selections": ("28f24fd8d5e1073b", "af3121e54f6eabcf"),
    "opaque 16-bit bmp": ("5e41520af96f984c", "52e08cd09da588b3"),
    "white shape": ("f3e63cdd4df736b1", "78c93a5b0e40eb19"),
    "16-bit planar tiff": ("cf7538ef021b8035", "0142a6d5f9de2aae"),
    "big-endian float tiff": ("95ecaa6628ef960b", "29be318dd6588a50"),
    "psd with a selection": ("c5804f87d503914f", "db704e710888dd74"),
    "blended psd": ("c526660d4aca8a7d", "4ac370f27c8be06e"),
    "cmyk psd with alpha": ("9af8f8147e8c5c87", "f79f0ebbad47c633"),
    "16-bit bmp with alpha": ("48a692150c811030", "52e08cd09da588b3"),
    "bmp with unused alpha": ("1b2c0ffc79b02d4a", "78c93a5b0e40eb19"),
    "bmp of two grays": ("bb0e49e2b193afc7", "610c78ded95a44d8"),
    "icon": ("b65d9924769794b4", "c812303069eb68ff"),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_files_cache_key_changes_exactly_if_its_pixels_do(name):
    data = (UNCHANGED_FILES | CORRECTED_FILES)[name]
    keys = MediaKeys("a" * 40, "auto", {})
    released_key, released_pixels = RELEASED[name]
    assert keys.key(data, {"size": 512}).startswith(released_key), "the test's file has changed"
    image = ImageFile(data, "content[0]", keys, max_pixels=10**6)
    assert image.check() == (name in CORRECTED_FILES)
    has_same_key = image.cache_key({"size": 512}).startswith(released_key)
    has_same_pixels = hashlib.sha256(image.decode().tobytes()).hexdigest().startswith(released_pixels)
    assert has_same_key == has_same_pixels == (name in UNCHANGED_FILES)
