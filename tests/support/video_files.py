"""Makes video files whose frames show their own numbers."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

SIZE = (192, 128)
_NUM_BITS = 12
_FAST_OPTIONS = {
    "libx264": {"preset": "veryfast", "sc_threshold": "0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
    "libvpx": {"deadline": "realtime"},
    "libsvtav1": {"preset": "12"},
}


def numbered(number, size=SIZE):
    """Returns a picture with a red upper left, a blue upper right, and the number's bits below."""
    pixels = np.zeros((2, _NUM_BITS, 3), np.uint8)
    pixels[0, : _NUM_BITS // 2] = (200, 40, 40)
    pixels[0, _NUM_BITS // 2 :] = (40, 40, 200)
    pixels[1] = [[255 * (number >> bit & 1)] for bit in range(_NUM_BITS)]
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


def number_of(image):
    bits = np.asarray(image.convert("L").resize((_NUM_BITS, 2), Image.Resampling.BOX))[1] > 127
    return sum(int(bit) << index for index, bit in enumerate(bits))


class _Unseekable:
    """A file like a browser's recording, into whose header no duration or index can be written."""

    def __init__(self, buffer):
        self.write = buffer.write


def encode(
    images,
    container="mp4",
    codec="libx264",
    *,
    rate=10,
    ticks=None,
    pix_fmt="yuv420p",
    options=None,
    container_options=None,
    is_live=False,
    prepare=lambda stream: None,
):
    """Returns a file of these pictures. `ticks` are their timestamps, by default 0, 1, 2 and so on."""
    buffer = io.BytesIO()
    file = _Unseekable(buffer) if is_live else buffer
    with av.open(file, "w", container, container_options=container_options) as output:
        stream = None
        for index, image in enumerate(images):
            if stream is None:
                stream = output.add_stream(codec, rate, _FAST_OPTIONS.get(codec, {}) | (options or {}))
                stream.width, stream.height = image.width, image.height
                stream.pix_fmt = pix_fmt
                prepare(stream)
            frame = image if isinstance(image, av.VideoFrame) else av.VideoFrame.from_image(image)
            frame.pts = ticks[index] if ticks else index
            frame.time_base = Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return buffer.getvalue()


def counting(num_frames, *arguments, size=SIZE, **options):
    return encode((numbered(index, size) for index in range(num_frames)), *arguments, **options)


def lossless(images, rate):
    """Returns a file that decodes to exactly these pictures."""
    return encode(images, "mov", "png", rate=rate, pix_fmt="rgb24")


def with_cover_art(num_frames, *, is_marked):
    """Returns an MP4 or an MKV whose first track is one large picture, before any frames and some sound."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4" if is_marked else "matroska") as output:
        cover = output.add_stream("mjpeg", 10, width=400, height=400, pix_fmt="yuvj420p")
        if is_marked:
            cover.disposition = av.stream.Disposition.attached_pic
        sound = output.add_stream("aac", 16_000, layout="mono")
        tracks = {cover: [numbered(999, (400, 400))]}
        if num_frames:
            track = output.add_stream("libx264", 10, width=SIZE[0], height=SIZE[1])
            tracks[track] = map(numbered, range(num_frames))
        for stream, images in tracks.items():
            for image in images:
                output.mux(stream.encode(av.VideoFrame.from_image(image)))
            output.mux(stream.encode(None))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16_000), np.float32), "fltp", "mono")
        silence.rate = 16_000
        output.mux([*sound.encode(silence), *sound.encode(None)])
    return buffer.getvalue()
