"""Audio files and raw live samples decode to mono at the model's rate, or are refused."""

import asyncio
import io
import tracemalloc

import av
import numpy as np
import pytest

from support import audio_files
from support.audio_files import RATE, encoded, saved, tone
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.media import audio
from triptych.tokenizer.media.audio import AudioReader
from triptych.tokenizer.media.samples import PcmDecoder
from triptych.v1.transcription_pb2 import SAMPLE_ENCODING_ALAW, SAMPLE_ENCODING_MULAW, LiveAudio


def read_chunks(data, max_seconds=10_800):
    reader = AudioReader(io.BytesIO(data), RATE, max_seconds, "file")
    while len(chunk := reader.read()):
        yield chunk


def read(data, **options):
    return np.concatenate(list(read_chunks(data, **options)))


def assert_tone(samples, seconds=2, slack=0.0):
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(seconds * RATE, abs=slack * RATE)
    pitch = np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)
    assert pitch == pytest.approx(440, abs=1)
    assert 0.1 < samples.std() < 0.25


@pytest.mark.parametrize(
    ("rate", "channels", "format", "subtype"),
    [
        (16_000, 2, "WAV", "PCM_16"),
        (8_000, 1, "WAV", "ULAW"),
        (11_025, 1, "WAV", "PCM_U8"),
        (96_000, 12, "WAVEX", "PCM_24"),
        (48_000, 1, "RF64", "FLOAT"),
        (22_050, 1, "FLAC", None),
        (44_100, 2, "AIFF", None),
        (44_100, 2, "MP3", None),
        (48_000, 6, "OGG", None),
    ],
)
def test_a_tone_keeps_its_pitch_and_length(rate, channels, format, subtype):
    samples = np.stack([tone(440, 2, rate)] * channels, axis=1)
    assert_tone(read(saved(samples, rate, format, subtype=subtype)))


@pytest.mark.parametrize(
    ("container", "codec", "layout"),
    [
        ("mp4", "aac", "stereo"),
        ("ipod", "alac", "mono"),
        ("adts", "aac", "5.1"),
        ("webm", "libopus", "mono"),
        ("ogg", "libopus", "stereo"),
        ("matroska", "flac", "7.1"),
        ("asf", "wmav2", "stereo"),
        ("mpegts", "mp2", "stereo"),
        ("wav", "libmp3lame", "mono"),
    ],
)
def test_containers_and_codecs(container, codec, layout):
    assert_tone(read(encoded(tone(440, 2), container, codec, layout)), slack=0.1)


@pytest.mark.parametrize("size", [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f"])
def test_a_wav_that_was_written_to_a_pipe_is_read_to_its_end(size):
    wav = saved(tone(440, 2))
    assert np.array_equal(read(wav[:4] + size + wav[8:40] + size + wav[44:]), read(wav))


@pytest.mark.parametrize(("format", "second_rate"), [("MP3", 44_100), ("MP3", 22_050), ("OGG", 44_100)])
def test_files_that_were_joined_are_read_whole(format, second_rate):
    joined = b"".join(saved(tone(440, 2, rate), rate, format) for rate in (44_100, second_rate))
    assert len(read(joined)) == pytest.approx(4 * RATE, abs=0.2 * RATE)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_file_that_is_cut_short_gives_what_it_has(format):
    data = saved(audio_files.warble(0, 20), format=format)
    assert 7 * RATE < len(read(data[: len(data) // 2])) < 11 * RATE


def test_a_channel_that_is_wired_backwards_does_not_cancel():
    assert_tone(read(saved(np.stack([tone(440, 2), -tone(440, 2)], axis=1))))


def test_memory_does_not_grow_with_length():
    hour = saved(np.zeros(3600 * 8000, np.int16), 8000, "FLAC")
    tracemalloc.start()
    try:
        assert sum(map(len, read_chunks(hour))) == 3600 * RATE
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "cannot read"),
        (b"not audio" * 999, "cannot read"),
        (saved(np.zeros(0)), "no samples"),
        (saved(np.full(9, np.nan), subtype="FLOAT"), "not finite"),
        (saved(np.zeros(61_000), 1000, "FLAC"), "--max-audio-seconds"),
        (saved(np.zeros(61 * 8000), 8000, "OGG"), "--max-audio-seconds"),
    ],
    ids=["nothing", "text", "empty", "nan", "long", "long-ogg"],
)
def test_a_bad_file_is_refused(data, problem):
    with pytest.raises(InvalidRequest, match=f"^file: .*{problem}"):
        read(data, max_seconds=60)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile a.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_file_named_inside_another_is_not_opened(playlist, tmp_path, monkeypatch):
    (tmp_path / "a.mp3").write_bytes(saved(tone(440, 2), format="MP3"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidRequest, match="cannot read"):
        read(playlist.encode())


@pytest.mark.parametrize(
    ("encoding", "subtype", "rate"),
    [
        (0, "PCM_16", 24_000),
        (SAMPLE_ENCODING_MULAW, "ULAW", 8000),
        (SAMPLE_ENCODING_ALAW, "ALAW", 8000),
    ],
)
def test_live_samples_are_the_same_at_any_chunk_size(encoding, subtype, rate):
    data = saved(tone(440, 2, rate), rate, "RAW", subtype=subtype)

    def decode(chunk_size):
        decoder = PcmDecoder(LiveAudio(encoding=encoding, sample_rate=rate), RATE)
        chunks = [decoder.push(data[start : start + chunk_size]) for start in range(0, len(data), chunk_size)]
        return np.concatenate([*chunks, decoder.flush()])

    assert_tone(decode(333))
    assert np.array_equal(decode(333), decode(len(data)))


def test_joined_ogg_files_may_have_different_codecs():
    joined = saved(tone(440, 2), format="OGG") + encoded(tone(440, 2), "ogg", "libopus", "stereo")
    assert len(read(joined)) == pytest.approx(4 * RATE, abs=0.1 * RATE)


def test_an_id3_tag_may_come_before_a_wav():
    assert_tone(read(b"ID3\3\0\0\0\0\1\2" + bytes(130) + saved(tone(440, 2))))


def test_a_dropout_keeps_its_length():
    source = io.BytesIO(encoded(tone(440, 2), "webm", "libopus"))
    file = io.BytesIO()
    with av.open(source) as whole, av.open(file, "w", "webm") as gapped:
        stream = gapped.add_stream_from_template(whole.streams.audio[0])
        for packet in whole.demux():
            if not packet.size:
                continue
            packet.stream = stream
            if packet.pts > 1000:
                packet.pts += 20_000
            packet.dts = packet.pts
            gapped.mux(packet)
    samples = read(file.getvalue())
    assert len(samples) == pytest.approx(22 * RATE, abs=0.05 * RATE)
    assert not samples[2 * RATE : 20 * RATE].any()


class CountingFile(io.BytesIO):
    num_reads = 0

    def read(self, size):
        self.num_reads += 1
        return super().read(size)


def ogg_of_empty_pages(num_pages):
    """Returns an Ogg file that is nearly all pages with nothing in them."""
    return saved(tone(440, 2), format="OGG") + (b"OggS" + bytes(23)) * num_pages


def test_a_file_that_is_all_work_and_no_sound_is_refused(monkeypatch):
    monkeypatch.setattr(audio, "_BASE_CPU_SECONDS", 0.05)
    monkeypatch.setattr(audio, "_OPENING_CPU_SECONDS", 0.01)
    with pytest.raises(InvalidRequest, match=r"^file: .*too long to decode"):
        read(ogg_of_empty_pages(500_000))


async def test_decoding_stops_at_a_hang_up(monkeypatch):
    monkeypatch.setattr(audio, "_OPENING_CPU_SECONDS", 0.01)
    num_pages = 2_000_000
    file = CountingFile(ogg_of_empty_pages(num_pages))
    chunks = AudioReader(file, RATE, 60, "file").chunks()
    reading = asyncio.ensure_future(anext(chunks))
    await asyncio.sleep(0.01)
    reading.cancel()
    num_reads = 0
    while num_reads != file.num_reads:
        num_reads = file.num_reads
        await asyncio.sleep(0.1)
    assert num_reads < num_pages / 4


def test_too_many_samples_over_all_channels_are_refused_from_the_header():
    flac = bytearray(saved(np.zeros((100, 8)), 384_000, "FLAC"))
    # These bytes of STREAMINFO are the low bits of the number of samples in each channel.
    flac[22:26] = (3600 * 384_000).to_bytes(4)
    with pytest.raises(InvalidRequest, match="lower rate or with fewer channels"):
        read(bytes(flac))


def matroska_of_one_packet(num_samples, picture_side=None):
    """Returns 8-bit silence at 1 kHz, after a black picture of `picture_side` pixels square if given."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as output:
        sound = output.add_stream("pcm_u8", 1000, layout="mono")
        if picture_side:
            video = output.add_stream("mpeg4", width=picture_side, height=picture_side)
            output.mux([*video.encode(av.VideoFrame(picture_side, picture_side)), *video.encode(None)])
        packet = av.Packet(b"\x80" * num_samples)
        packet.stream = sound
        packet.pts = packet.dts = 0
        output.mux(packet)
    return file.getvalue()


def test_one_long_packet_is_read_in_short_chunks_and_a_huge_one_is_refused():
    lengths = [len(chunk) for chunk in read_chunks(matroska_of_one_packet(600_000))]
    assert sum(lengths) == 600 * RATE
    assert max(lengths) < 20 * RATE
    with pytest.raises(InvalidRequest, match="a packet of sound is larger"):
        read(matroska_of_one_packet(33 << 20))


def test_a_videos_sound_track_is_read():
    assert len(read(matroska_of_one_packet(2000, picture_side=64))) == 2 * RATE
