"""Decoded pixels of any mode, depth and colour space to 8-bit sRGB on white."""

import contextlib
import io
from typing import Any

import numpy as np
from PIL import Image, ImageCms

_BITS_TAG, _PHOTOMETRIC_TAG, _SAMPLE_FORMAT_TAG = 258, 262, 339
_WHITE_IS_ZERO, _SIGNED = 0, 2
_SRGB_GAMMA = 1 / 2.2
_MODES_BY_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def to_srgb(file: Image.Image) -> Image.Image:
    image = _eight_bit_grey(file) if file.mode.startswith(("I", "F")) else file
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    image = _in_srgb(image, file.info)
    if alpha:
        image, colours = Image.new("RGB", image.size, "white"), image
        image.paste(colours, mask=alpha)
    return image


def _eight_bit_grey(file: Image.Image) -> Image.Image:
    """Pillow would clip deep grey at 255."""
    values, tags = np.asarray(file), getattr(file, "tag_v2", {})
    signed = _SIGNED in tags.get(_SAMPLE_FORMAT_TAG, ())
    if file.mode == "I" and not signed:
        values = values.view(np.uint32)
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    black, white = 0.0, 1.0 if file.mode == "F" else 2.0 ** tags.get(_BITS_TAG, (16,))[0] - 1
    if signed or white > 65535 or levels.min() < black or levels.max() > white:
        # Measurements have no agreed black and white, so viewers stretch what is there.
        black, white = min(float(levels.min()), 0), float(levels.max())
    levels -= black
    levels *= 255 / ((white - black) or 1)
    grey = levels.round(out=levels).astype(np.uint8)
    image = Image.fromarray(255 - grey if tags.get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO else grey)
    if "transparency" in file.info:
        image.putalpha(Image.fromarray(values != file.info["transparency"]))
    return image


def _in_srgb(image: Image.Image, info: dict[Any, Any]) -> Image.Image:
    if info.get("icc_profile") and image.mode != "LAB":
        # Viewers pass over a profile that is damaged, or made for another kind of picture.
        with contextlib.suppress(OSError, ImageCms.PyCMSError, KeyError, TypeError, ValueError):
            profile = ImageCms.ImageCmsProfile(io.BytesIO(info["icc_profile"]))
            mode = _MODES_BY_SPACE[profile.profile.xcolor_space]
            fits = image.mode.startswith(mode) or (mode == "RGB" and image.mode in ("P", "YCbCr"))
            if fits and not (profile.profile.profile_description or "").lower().startswith("srgb"):
                srgb = ImageCms.createProfile("sRGB")
                return (
                    ImageCms.profileToProfile(image.convert(mode), profile, srgb, outputMode="RGB") or image
                )
    image = image if image.mode == "RGB" else image.convert("RGB")
    gamma = info.get("gamma")
    if gamma and "srgb" not in info and "icc_profile" not in info and abs(gamma / _SRGB_GAMMA - 1) > 0.05:
        return image.point([round(255 * (level / 255) ** (_SRGB_GAMMA / gamma)) for level in range(256)] * 3)
    return image
