"""Windows, segments and utterances end at pauses and lose no audio, and their transcripts join up."""

import asyncio

import numpy as np
import pytest

from support import audio_files
from support.audio_files import RATE, tone, warble
from triptych.core.settings import Settings
from triptych.core.streams import SharedConcurrencyLimit, chain_concurrently
from triptych.models.registry import open_family
from triptych.tokenizer.speech.cutting import cut_windows
from triptych.tokenizer.speech.segments import cut_segments
from triptych.tokenizer.speech.transcript import DecodingStats, Phrase, TimedText
from triptych.tokenizer.speech.utterances import UtteranceEnd, UtteranceSplitter, UtteranceStart
from triptych.tokenizer.speech.voice_activity import is_stationary
from triptych.tokenizer.speech.whisper_overlap import merge_overlap
from triptych.v1.transcription_pb2 import PauseDetection


async def chunks_of(samples, chunk_size):
    for start in range(0, len(samples), chunk_size):
        yield samples[start : start + chunk_size]


def audio_with_pauses(seconds, pauses_at):
    samples = warble(0, seconds)
    for second in pauses_at:
        samples[second * RATE : (second + 1) * RATE] = 0
    return samples


def phrases_of_one_word_a_second(text, start):
    words = [
        TimedText(f" {word}", token_ids=[], start=start + index, end=start + index + 1)
        for index, word in enumerate(text.split())
    ]
    return [Phrase(words, DecodingStats(0, 0, 0, 0))]


async def test_windows_end_in_pauses_or_else_overlap():
    samples = audio_with_pauses(95, pauses_at=[23, 50])
    windows = [window async for window in cut_windows(chunks_of(samples, 7001), RATE, 30 * RATE)]
    cuts = []
    for window in windows:
        end_sample = window.start_sample + len(window.samples)
        assert np.array_equal(window.samples, samples[window.start_sample : end_sample])
        cuts.append((window.start_sample // RATE, end_sample // RATE, window.overlaps_next))
    assert cuts[:3] == [(0, 23, False), (23, 50, False), (50, 80, True)]
    assert cuts[3] in [(74, 95, False), (75, 95, False)]
    assert windows[1].start_sample == len(windows[0].samples)


@pytest.mark.parametrize("later_start", [1.4, 0.6])
def test_overlapping_windows_are_joined_at_a_word_that_both_have(later_start):
    earlier = phrases_of_one_word_a_second("zero one two three fo", start=0)
    later = phrases_of_one_word_a_second("ne two, three four five", start=later_start)
    [first], [second] = merge_overlap(earlier, later, start=1, end=5)
    text = first.to_proto(word_timestamps=False).text + second.to_proto(word_timestamps=False).text
    assert text.replace(",", "") == " zero one two three four five"


def test_words_that_only_one_of_two_overlapping_windows_has_are_kept():
    later = phrases_of_one_word_a_second("one two three four", start=1)
    assert merge_overlap([], later, start=1, end=5) == ([], later)


async def test_segments_are_bounded_and_the_same_at_any_chunk_size(tiny_voxtral):
    processor = open_family(Settings(str(tiny_voxtral))).load_processor("audio")
    samples = audio_with_pauses(25, pauses_at=[8])[:-77]

    async def cut(chunk_size):
        segments = cut_segments(chunks_of(samples, chunk_size), processor, max_samples=10 * RATE)
        return [segment async for segment in segments]

    from_small_chunks = await cut(999)
    from_one_chunk = await cut(10**6)
    assert [segment.start_sample // RATE for segment in from_small_chunks] == [0, 8, 18]
    assert sum(segment.num_samples for segment in from_small_chunks) == len(samples)
    for segment, expected in zip(from_small_chunks, from_one_chunk, strict=True):
        assert segment.features.is_complete
        assert np.array_equal(segment.features.steps, expected.features.steps)


# Noise passes for speech until its level is known.
@pytest.mark.parametrize(("noise", "expected_starts"), [(0, [3.7, 9.7]), (0.01, [0, 3.7, 9.7])])
def test_speech_starts_an_utterance_and_a_pause_ends_it(noise, expected_starts):
    silence = np.zeros(4 * RATE, np.float32)
    samples = np.concatenate([silence, warble(0, 2), silence, warble(1, 1), silence])
    samples += np.random.default_rng(0).normal(0, noise, len(samples))
    splitter = UtteranceSplitter(RATE)
    splitter.set_pause_detection(PauseDetection())
    outputs = []
    for start in range(0, len(samples), 999):
        outputs.extend(splitter.push(samples[start : start + 999]))
    starts = [output.start_seconds for output in outputs if isinstance(output, UtteranceStart)]
    assert starts == pytest.approx(expected_starts, abs=0.05)
    assert sum(output is UtteranceEnd.COMMIT for output in outputs) == len(expected_starts)


def test_silence_hiss_and_hum_are_stationary_but_speech_in_noise_is_not(spoken_samples):
    hiss = np.random.default_rng(0).normal(0, spoken_samples.std(), 30 * RATE).astype(np.float32)
    assert is_stationary(hiss[:160], RATE)
    for sound in (0 * hiss, hiss, tone(50, 9), tone(443, 9) + hiss[: 9 * RATE] / 100):
        assert is_stationary(sound, RATE)
        assert is_stationary(np.pad(sound[:13_000], 5 * RATE), RATE)
    for word in ("no", "oh", "yes"):
        assert not is_stationary(audio_files.samples_of(audio_files.speak(word)), RATE)
    assert not is_stationary(np.concatenate([tone(1000, 9), spoken_samples / 10]), RATE)
    assert not is_stationary(spoken_samples + hiss[: len(spoken_samples)], RATE)
    assert not is_stationary(spoken_samples / 300, RATE)


async def test_streams_run_concurrently_within_their_limit_and_come_in_order():
    limit = SharedConcurrencyLimit(6)
    running = set()
    concurrency = []

    async def stream(number):
        running.add(number)
        concurrency.append(len(running))
        await asyncio.sleep(0.001 * (9 - number))
        running.remove(number)
        yield number

    async def streams():
        for number in range(9):
            yield stream(number)

    with limit.join(), limit.join() as max_concurrency:
        results = [number async for number in chain_concurrently(streams(), max_concurrency)]
    assert results == list(range(9))
    assert max(concurrency) == 3
