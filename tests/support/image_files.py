"""Generated test images, as the bytes of PNG files unless a function says otherwise."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageDraw


def saved(image, format="PNG", **options):
    """Returns the bytes of a Pillow image saved in `format`."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def plain(color, size=(64, 64)):
    """Returns an image of one color."""
    return saved(Image.new("RGB", size, color))


def circle(color, size=(320, 240)):
    """Returns a filled circle on white."""
    width, height = size
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((width / 2, height / 2), radius=min(size) / 3, fill=color)
    return saved(image)


def noise_image(seed, size=(64, 64)):
    """Returns random pixels as a Pillow image."""
    width, height = size
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def noise(seed, size=(64, 64)):
    """Returns an image of random pixels."""
    return saved(noise_image(seed, size))


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_claiming_size(width, height):
    """Returns a PNG whose header is whole, but which is refused as damaged if it is ever decoded."""
    data = plain("red")
    return data[:8] + png_chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29]) + data[33:]


def writing(color, size=(200, 60), mode="RGBA", **text_options):
    """Returns a word on a transparent ground, as a Pillow image."""
    image = Image.new(mode, size)
    ImageDraw.Draw(image).text((10, 5), "Hello", fill=color, font_size=40, **text_options)
    return image
