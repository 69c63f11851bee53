"""Videos as people have them show what a player shows. The subprocess's jobs are called directly."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from support import audio_files
from support.video_files import SIZE, counting, encode, number_of, numbered, with_cover_art
from triptych.tokenizer.media.video import reader, sampling
from triptych.tokenizer.media.workers import MediaError

RED = (200, 40, 40)
GOP = {"g": "10"}


def show(data, count):
    """Returns a file's track, and the times and pictures of `count` frames."""
    [track] = reader.probe(data)
    samples = sampling.sample_frames(track, count)
    frames = reader.decode(data, track, [sample.index for sample in samples])
    images = [Image.frombytes("RGB", size, pixels) for size, pixels in frames]
    assert {image.size for image in images} == {track.geometry.size}
    return track, [sample.time for sample in samples], images


def upper_left(image):
    return image.getpixel((image.width // 4, image.height // 4))


FILES = {
    "H.264 in MP4": lambda: counting(41, options=GOP),
    "open GOPs": lambda: counting(41, options=GOP | {"x264-params": "open-gop=1:b-adapt=0"}),
    "fragmented MP4": lambda: counting(
        41, options=GOP, container_options={"movflags": "frag_keyframe+empty_moov"}
    ),
    "HEVC in MOV": lambda: counting(41, "mov", "libx265", options=GOP),
    "10-bit HEVC in MKV": lambda: counting(41, "matroska", "libx265", pix_fmt="yuv420p10le", options=GOP),
    "VP9 in WebM": lambda: counting(41, "webm", "libvpx-vp9", options=GOP),
    "AV1 in MP4": lambda: counting(41, "mp4", "libsvtav1", options=GOP),
    "a browser's VP8": lambda: counting(41, "webm", "libvpx", options=GOP, is_live=True),
    "H.264 in AVI": lambda: counting(41, "avi", options=GOP),
    "MPEG-4 in AVI": lambda: counting(41, "avi", "mpeg4", options=GOP | {"bf": "2"}),
    "MJPEG in AVI": lambda: counting(41, "avi", "mjpeg", pix_fmt="yuvj420p"),
    "a transport stream": lambda: counting(41, "mpegts", options=GOP),
    "a late start": lambda: counting(41, "matroska", ticks=range(500, 541), options=GOP),
    "cover art": lambda: with_cover_art(41, is_marked=True),
    "cover art as a track": lambda: with_cover_art(41, is_marked=False),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_gives_the_same_frames_at_the_same_times(name):
    track, times, images = show(FILES[name](), 7)
    assert list(map(number_of, images)) == [0, 6, 13, 20, 26, 33, 40]
    assert times == pytest.approx([0, 0.6, 1.3, 2, 2.6, 3.3, 4])
    assert track.duration == pytest.approx(4.1, abs=0.01)
    assert images[0].size == SIZE
    assert upper_left(images[0]) == pytest.approx(RED, abs=8)


@pytest.mark.parametrize(
    "name", ["H.264 in MP4", "open GOPs", "HEVC in MOV", "AV1 in MP4", "H.264 in AVI", "MPEG-4 in AVI"]
)
def test_each_frame_is_the_same_alone_as_among_all(name):
    data = FILES[name]()
    [track] = reader.probe(data)
    alone = [frame for index in range(41) for frame in reader.decode(data, track, [index])]
    assert alone == list(reader.decode(data, track, range(41)))
    assert [number_of(Image.frombytes("RGB", *frame)) for frame in alone] == list(range(41))


def test_a_gif_keeps_its_delays_and_is_drawn_over_its_earlier_frames():
    buffer = io.BytesIO()
    frames = [numbered(index) for index in range(4)]
    frames[0].save(buffer, "GIF", save_all=True, append_images=frames[1:], duration=[100, 500, 200, 100])
    _, times, images = show(buffer.getvalue(), 2)
    assert (times, list(map(number_of, images))) == ([0, 0.8], [0, 3])
    assert upper_left(images[1]) == RED


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_phones_rotation_is_applied(degrees, is_mirrored):
    upright = numbered(5)
    unmirrored = upright.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_mirrored else upright
    stored = unmirrored.rotate(-degrees, expand=True)
    data = encode(
        [stored] * 2, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored)
    )
    _, _, [image] = show(data, 1)
    assert (image.size, number_of(image)) == (SIZE, 5)
    assert upper_left(image) == pytest.approx(RED, abs=8)


def test_pixels_become_square():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    _, _, images = show(counting(3, prepare=widen), 3)
    assert (images[2].size, number_of(images[2])) == ((288, 128), 2)


def test_a_variable_rate_is_sampled_by_time():
    _, times, images = show(counting(12, ticks=[*range(10), 50, 100]), 5)
    assert (times, list(map(number_of, images))) == ([0, 2.5, 5, 7.5, 10], [0, 9, 10, 10, 11])


def test_a_single_frame_is_a_video():
    _, times, images = show(counting(1), 8)
    assert (times, list(map(number_of, images))) == ([0], [0])


def test_frames_that_a_trimmed_file_hides_are_not_shown():
    _, times, images = show(counting(20, ticks=range(-5, 15)), 2)
    assert (times, list(map(number_of, images))) == ([0, 1.4], [5, 19])


def test_a_frame_of_another_shape_is_padded():
    data = counting(5, "mpegts") + counting(5, "mpegts", size=(64, 128), ticks=range(20, 25))
    _, _, [_, last] = show(data, 2)
    assert upper_left(last) == (0, 0, 0)
    assert number_of(last.crop((64, 0, 128, 128))) == 4


@pytest.mark.parametrize(("size", "is_tagged"), [(SIZE, True), ((1280, 720), False), ((2560, 1440), False)])
def test_hd_colors_are_right_and_large_frames_are_reduced(size, is_tagged):
    frame = av.VideoFrame.from_image(numbered(1, size)).reformat(format="yuv420p", dst_colorspace="ITU709")
    frame.colorspace = 1 if is_tagged else 2

    def tag(stream):
        stream.codec_context.colorspace = frame.colorspace

    _, _, [image] = show(encode([frame], prepare=tag), 1)
    assert upper_left(image) == pytest.approx(RED, abs=4)
    assert image.size == min(size, (1920, 1080))


@pytest.mark.parametrize(("transfer", "signal"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdr_white_is_shown_bright(transfer, signal):
    # These signals are the white of paper, by ITU-R BT.2408.
    frame = av.VideoFrame(*SIZE, "yuv420p10le")
    for plane, values in zip(frame.planes, (round(64 + 876 * signal), 512, 512), strict=True):
        plane.update(np.full(plane.buffer_size // 2, values, np.uint16).tobytes())

    def tag(stream):
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = transfer, 9, 9
        frame.color_trc, frame.color_primaries, frame.colorspace = transfer, 9, 9

    # With B-frames allowed, a lone frame from x265 is now and then refused by the muxer.
    options = {"x265-params": "bframes=0:log-level=none"}
    data = encode([frame], "mov", "libx265", pix_fmt="yuv420p10le", options=options, prepare=tag)
    _, _, [image] = show(data, 1)
    assert min(upper_left(image)) > 255 * signal + 8


def test_a_long_video_decodes_only_its_keyframes(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_PIXELS_FOR_EXACT_TIMES", 0)
    data = counting(400, options={"g": "30"})
    decoded = []
    decode = reader._decode_from_keyframes
    monkeypatch.setattr(
        reader,
        "_decode_from_keyframes",
        lambda *args: (decoded.append(each) or each for each in decode(*args)),
    )
    _, times, images = show(data, 5)
    assert (times, list(map(number_of, images))) == ([0, 9, 21, 30, 39], [0, 90, 210, 300, 390])
    assert len(decoded) == 1 + 5


def test_a_file_that_is_cut_short_shows_what_it_has():
    data = counting(200, "matroska", options=GOP)
    _, times, images = show(data[: len(data) // 2], 4)
    assert 5 < times[-1] < 12
    assert [number_of(image) / 10 for image in images] == pytest.approx(times)


def test_a_download_that_left_zeros_ends_where_they_begin():
    data = counting(100, options={"g": "250"}, container_options={"movflags": "frag_keyframe+empty_moov"})
    start = (data.index(b"mdat") + len(data)) // 2
    track, times, images = show(data[:start] + bytes(len(data) - start), 3)
    assert track.duration < 8
    assert [number_of(image) / 10 for image in images] == pytest.approx(times, abs=0.41)


def test_files_that_were_joined_are_shown_one_after_another():
    second = encode(map(numbered, range(100, 120)), "mpegts")
    _, times, images = show(counting(20, "mpegts") + second, 4)
    assert (times, list(map(number_of, images))) == ([0, 1.3, 2.6, 3.9], [0, 13, 106, 119])


def scrambled():
    data = counting(40, options=GOP)
    start, end = data.index(b"mdat") + 4, data.index(b"moov") - 4
    return data[:start] + bytes(end - start) + data[end:]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: audio_files.saved(np.zeros(16_000)), "only sound"),
        (lambda: with_cover_art(0, is_marked=True), "only sound"),
        (lambda: counting(40)[:1500], "its index is missing"),
        (scrambled, "too damaged"),
        (lambda: b"", "not a video"),
        (
            lambda: counting(2, rate=1, ticks=[0, 50_000], container="matroska"),
            "longer than the limit of 12 hours",
        ),
    ],
)
def test_what_no_player_shows_is_refused(make, problem):
    with pytest.raises(MediaError, match=problem):
        show(make(), 4)


def test_too_large_a_frame_is_refused_as_such():
    data = encode([Image.new("RGB", (6400, 6000))], "avi", "mjpeg", pix_fmt="yuvj420p")
    with pytest.raises(MediaError, match="larger than the limit of 36 megapixels"):
        show(data, 1)


@pytest.mark.parametrize(
    "playlist", ["ffconcat version 1.0\nfile {}\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n"]
)
def test_a_playlist_opens_nothing(tmp_path, monkeypatch, playlist):
    (tmp_path / "other.ts").write_bytes(counting(5, "mpegts"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MediaError, match="not a video"):
        show(playlist.format("other.ts").encode(), 1)
