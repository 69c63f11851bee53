"""Pictures made on the spot, as file bytes."""

import io

import numpy as np
from PIL import Image, ImageDraw


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def plain(colour, size=(64, 64)):
    return saved(Image.new("RGB", size, colour))


def circle(colour, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return saved(image)


def noise_image(seed, size=(64, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def noise(seed, size=(64, 64)):
    return saved(noise_image(seed, size))
