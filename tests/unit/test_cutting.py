"""Windows, segments and utterances lose no audio, and end at pauses."""

import asyncio

import numpy as np
import pytest

from support import recordings
from support.recordings import RATE, tone, warble
from triptych.core import subtitles
from triptych.core.settings import Settings
from triptych.core.streams import SharedConcurrencyLimit, in_order
from triptych.models.registry import open_family
from triptych.tokenizer.speech.loudness import is_steady
from triptych.tokenizer.speech.phrases import Figures, Phrase, Stretch, join
from triptych.tokenizer.speech.segments import cut_segments
from triptych.tokenizer.speech.utterances import Begin, End, Utterances
from triptych.tokenizer.speech.windows import cut_windows
from triptych.v1.transcription_pb2 import PauseDetection


async def sliced(samples, step):
    for start in range(0, len(samples), step):
        yield samples[start : start + step]


def with_pauses(seconds, *pauses):
    samples = warble(0, seconds)
    for second in pauses:
        samples[second * RATE : (second + 1) * RATE] = 0
    return samples


async def test_windows_end_in_pauses_or_else_overlap():
    samples = with_pauses(95, 23, 50)
    windows = [each async for each in cut_windows(sliced(samples, 7001), RATE, 30 * RATE)]
    spans = [
        (each.start // RATE, (each.start + len(each.samples)) // RATE, each.overlaps_next) for each in windows
    ]
    assert spans[:3] == [(0, 23, False), (23, 50, False), (50, 80, True)]
    assert spans[3] in [(74, 95, False), (75, 95, False)]
    assert all(np.array_equal(each.samples, samples[each.start :][: len(each.samples)]) for each in windows)
    assert windows[1].start == len(windows[0].samples)


def test_overlapping_windows_part_at_a_word_that_both_heard():
    def heard(text, start):
        words = [Stretch(f" {word}", [], start + at, start + at + 1) for at, word in enumerate(text.split())]
        return [Phrase(words, Figures(0, 0, 0, 0))]

    for later in (heard("ne two, three four five", 1.4), heard("ne two, three four five", 0.6)):
        halves = join(heard("zero one two three fo", 0), later, 1, 5)
        assert (
            "".join(half[0].to_segment(False).text for half in halves).replace(",", "")
            == " zero one two three four five"
        )


async def test_segments_are_bounded_and_the_same_however_the_audio_is_sliced(tiny_voxtral):
    preprocessor, samples = (
        open_family(Settings(str(tiny_voxtral))).load_preprocessor(),
        with_pauses(25, 8)[:-77],
    )
    small, large = [
        [each async for each in cut_segments(sliced(samples, step), preprocessor, 10 * RATE)]
        for step in (999, 10**6)
    ]
    assert [each.start // RATE for each in small] == [0, 8, 18]
    assert sum(each.length for each in small) == len(samples)
    for one, other in zip(small, large, strict=True):
        assert one.media.is_complete
        assert np.array_equal(one.media.tiles, other.media.tiles)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_speech_begins_an_utterance_and_a_pause_ends_it(noise):
    quiet, utterances = np.zeros(4 * RATE, np.float32), Utterances(RATE)
    samples = np.concatenate([quiet, warble(0, 2), quiet, warble(1, 1), quiet])
    samples += np.random.default_rng(0).normal(0, noise, len(samples))
    utterances.detect_pauses(PauseDetection())
    news = [each for start in range(0, len(samples), 999) for each in utterances.hear(samples[start:][:999])]
    # Noise passes for speech until its level is known.
    assert [each.seconds for each in news if isinstance(each, Begin)] == pytest.approx(
        [0] * bool(noise) + [3.7, 9.7], abs=0.05
    )
    assert sum(each is End.COMMIT for each in news) == 2 + bool(noise)


def test_silence_hiss_and_hum_are_steady_but_speech_in_noise_is_not(spoken_samples):
    hiss = np.random.default_rng(0).normal(0, spoken_samples.std(), 30 * RATE).astype(np.float32)
    for steady in (0 * hiss, hiss, hiss[:160], tone(50, 9), tone(443, 9) + hiss[: 9 * RATE] / 100):
        assert is_steady(steady, RATE)
        assert is_steady(np.pad(steady[:13_000], 5 * RATE), RATE) or len(steady) == 160
    assert not is_steady(np.concatenate([tone(1000, 9), spoken_samples / 10]), RATE)
    assert not any(
        is_steady(recordings.samples_of(recordings.speak(word)), RATE) for word in ("no", "oh", "yes")
    )
    assert not is_steady(spoken_samples + hiss[: len(spoken_samples)], RATE)
    assert not is_steady(spoken_samples / 300, RATE)


async def test_streams_run_side_by_side_within_their_share_and_come_in_order():
    allowance, running, most = SharedConcurrencyLimit(6), set(), []

    async def stream(number):
        running.add(number)
        most.append(len(running))
        await asyncio.sleep(0.001 * (9 - number))
        running.remove(number)
        yield number

    with allowance.share(), allowance.share() as width:
        streams = (stream(int(number[0])) async for number in sliced(np.arange(9), 1))
        assert [each async for each in in_order(streams, width)] == list(range(9))
    assert max(most) == 3


def test_text_stays_text_in_subtitles():
    text = " a\n\n<b> --> {\\an8} & c"
    assert (
        subtitles.cue("vtt", 1, 59.9996, 3661.5, text)
        == "00:01:00.000 --> 01:01:01.500\na &lt;b&gt; --&gt; {\\an8} &amp; c\n\n"
    )
    number, times, line, *_ = subtitles.cue("srt", 7, 0, 1, text).split("\n")
    assert (number, times, line.replace("\u2060", "")) == (
        "7",
        "00:00:00,000 --> 00:00:01,000",
        "a <b> --> {\\an8} & c",
    )
    assert not any(mark in line for mark in ("<b", "-->", "{\\"))
