"""Timed words become cues that are short, in order, and plain text."""

import random

import pytest

from support.cues import parse_cues
from triptych.core import subtitles
from triptych.core.errors import InvalidRequest
from triptych.v1.transcription_pb2 import Word


def timed(texts, seconds_each=0.3, start=0):
    starts = [start + index * seconds_each for index in range(len(texts))]
    return [
        Word(text=text, start_seconds=start, end_seconds=start + seconds_each)
        for text, start in zip(texts, starts, strict=True)
    ]


def spaced(text):
    return [f" {word}" for word in text.split()]


def cues_of(*segments, format="srt", **limits):
    writer = subtitles.CueWriter(format, subtitles.CueLimits(**limits))
    text = subtitles.format_header(format) + "".join(map(writer.format_segment, segments))
    return parse_cues(text, **limits)


def test_fluent_speech_is_cut_at_punctuation_and_at_word_times():
    text = (
        "We left the house before dawn, and walked along the river for hours. "
        "Nobody spoke until we reached the bridge, where the others were waiting for us."
    )
    cues = cues_of(timed(spaced(text)))
    assert [cue.lines for cue in cues] == [
        ["We left the house before dawn,", "and walked along the river for hours."],
        ["Nobody spoke until we reached the bridge,", "where the others were waiting for us."],
    ]
    assert [(cue.start, cue.end) for cue in cues] == [(0, 3.9), (3.9, 8.1)]


def test_no_cue_is_shown_through_a_long_pause():
    cues = cues_of(timed(spaced("wait for")) + timed(spaced("it"), start=4))
    assert [(cue.text, cue.end) for cue in cues] == [("wait for", 0.6), ("it", 4.3)]


def test_wide_characters_count_twice_and_a_mark_stays_on_its_letter():
    [cue] = cues_of(timed([*"今日は天気がとても良いの", "で、", *"みんなで公園へ行きましょ", "う。"], 0.2))
    assert cue.lines == ["今日は天気がとても良いので、", "みんなで公園へ行きましょう。"]
    thai = cues_of(timed(["ก", "ิน"] * 50, 0.1), max_line_width=7)
    assert {line for cue in thai for line in cue.lines} <= {"กิน", "กินกิน"}


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_any_words_keep_their_text_within_the_limits(format):
    rng = random.Random(0)
    texts = [" a", " word,", " end.", "語", "x" * 99, " --", ">", " <", "b>", "\n\n", " a\r\nb ", "&lt;", ""]
    for _ in range(60):
        limits = {
            "max_line_width": rng.choice([2, 9, 42]),
            "max_line_count": rng.choice([1, 2, 3]),
            "max_cue_seconds": rng.choice([0.5, 7]),
        }
        segments = [
            timed(rng.choices(texts, k=rng.randrange(20)), rng.choice([0, 0.3, 9]), start=index)
            for index in range(3)
        ]
        written = "".join(cue.text for cue in cues_of(*segments, format=format, **limits))
        spoken = "".join(word.text for segment in segments for word in segment)
        assert "".join(written.split()) == "".join(spoken.split())


@pytest.mark.parametrize(
    ("name", "value"), [("max_line_width", 1), ("max_line_count", 0), ("max_cue_seconds", float("nan"))]
)
def test_a_limit_out_of_range_is_refused(name, value):
    with pytest.raises(InvalidRequest, match=f"^{name}: "):
        subtitles.CueLimits(**{name: value})


def test_subtitles_escape_markup_in_the_text():
    text = " a\n\n<b> --> {\\an8} & c"
    vtt = subtitles.format_cue("vtt", 1, 59.9996, 3661.5, text)
    assert vtt == "00:01:00.000 --> 01:01:01.500\na &lt;b&gt; --&gt; {\\an8} &amp; c\n\n"
    number, times, line, *_ = subtitles.format_cue("srt", 7, 0, 1, text).split("\n")
    assert number == "7"
    assert times == "00:00:00,000 --> 00:00:01,000"
    assert line.replace("\u2060", "") == "a <b> --> {\\an8} & c"
    assert not any(markup in line for markup in ("<b", "-->", "{\\"))
