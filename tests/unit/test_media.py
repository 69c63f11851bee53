"""Reading pictures and recordings."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from support import pictures, recordings
from support.recordings import RATE, tone
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.audio import read_audio, split_at_pauses
from triptych.tokenizer.images import read_image


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_is_turned_as_a_viewer_turns_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = pictures.saved(pictures.noise_image(0, (24, 16)), "JPEG", exif=exif)
    assert np.array_equal(read_image(data, "image"), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_transparency_is_white_and_deep_grey_is_scaled():
    clear = pictures.saved(Image.new("RGBA", (2, 2), (9, 99, 0, 0)))
    grey = pictures.saved(Image.fromarray(np.full((2, 2), 0x8080, np.uint16)))
    assert read_image(clear, "image").getpixel((0, 0)) == (255, 255, 255)
    assert read_image(grey, "image").getpixel((0, 0)) == (128, 128, 128)


def png_claiming(width, height):
    data = pictures.plain("red")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a picture"),
        (pictures.saved(pictures.noise_image(0), "JPEG")[:1500], "damaged"),
        (png_claiming(20_000, 20_000), "128 megapixels"),
    ],
    ids=["empty", "postscript", "truncated", "huge"],
)
def test_a_bad_picture_is_refused_by_its_path(data, problem):
    with pytest.raises(InvalidRequest, match=rf"^content\[2\]: .*{problem}"):
        read_image(data, "content[2]")


@pytest.mark.parametrize(
    ("rate", "channels", "format"),
    [(16_000, 2, "WAV"), (8_000, 1, "WAV"), (22_050, 1, "FLAC"), (44_100, 2, "MP3"), (48_000, 6, "OGG")],
)
def test_a_tone_keeps_its_pitch_and_length(rate, channels, format):
    data = recordings.saved(np.stack([tone(440, 2, rate)] * channels, axis=1), rate, format)
    samples = read_audio(data, RATE, "audio")
    assert (samples.dtype, samples.shape) == (np.float32, (2 * RATE,))
    assert np.abs(np.fft.rfft(samples)).argmax() == 880


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"not audio", "cannot read"),
        (recordings.saved(np.zeros(0)), "no samples"),
        (recordings.saved(np.full(9, np.nan), subtype="FLOAT"), "not finite"),
        (recordings.saved(np.zeros(601_000), 1000, "FLAC"), "longer than"),
    ],
    ids=["text", "empty", "nan", "long"],
)
def test_a_bad_recording_is_refused(data, problem):
    with pytest.raises(InvalidRequest, match=problem):
        read_audio(data, RATE, "audio")


def test_a_long_recording_is_cut_at_its_pauses_and_loses_nothing():
    samples = tone(440, 70)
    for second in (23, 50):
        samples[second * RATE : (second + 1) * RATE] = 0
    windows = list(split_at_pauses(samples, 30 * RATE))
    assert [end // RATE for end in np.cumsum([len(window) for window in windows])] == [23, 50, 70]
    assert np.array_equal(np.concatenate(windows), samples)
