"""Whisper on files that take several windows: timestamps, cuts, streaming and fairness."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import speaker
from support.audio_api import assert_concurrent_transcriptions_match_sequential
from support.audio_files import RATE, saved
from support.cues import parse_cues
from support.scoring import count_word_errors, normalized_words, timestamp_errors

SENTENCES = speaker.sentences(12, seed=1)


@pytest.mark.parametrize(
    ("pauses", "min_deltas"),
    [
        pytest.param([7, 33], 2, id="two windows"),
        pytest.param([7, 1, 0.5, 12, 2, 0.5, 0.6, 33, 1, 4, 0.5, 9], 3, id="2 min", marks=pytest.mark.slow),
    ],
)
def test_timestamps_do_not_drift_in_any_response_format(whisper, pauses, min_deltas):
    speech = speaker.say_with_pauses(SENTENCES[: len(pauses)], pauses)
    wav = saved(speech.samples)

    result = whisper.transcribe(
        wav, response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    type(result).model_validate(result.to_dict())
    assert count_word_errors(speech.text, result.text) <= 2
    errors = timestamp_errors(speech.words, result.words)
    assert len(errors) > len(speech.words)
    assert errors.max() <= 0.3

    *deltas, done = whisper.transcribe(wav, stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert len(deltas) >= min_deltas
    assert "".join(event.delta for event in deltas) == result.text
    assert done.type == "transcript.text.done"
    assert done.text == result.text

    word_starts = [word.start for word in result.words]
    for response_format in ("srt", "vtt"):
        cues = parse_cues(whisper.transcribe(wav, response_format=response_format))
        assert " ".join(cue.text for cue in cues) == result.text
        assert all(round(cue.start, 3) in word_starts for cue in cues)


@pytest.mark.slow
def test_no_word_is_lost_or_repeated_where_there_is_no_pause_to_cut_at(whisper):
    speech = speaker.say(" ".join(speaker.sentences(14, seed=1)).replace(".", ""))
    assert len(speech.samples) > 45 * RATE
    result = whisper.transcribe(
        saved(speech.samples), response_format="verbose_json", timestamp_granularities=["word"]
    )
    assert len({segment.seek for segment in result.segments}) > 1
    assert len(normalized_words(result.text)) == len(speech.words)
    assert all(word.end <= next_word.start for word, next_word in itertools.pairwise(result.words))


@pytest.mark.slow
def test_long_file_does_not_starve_a_short_one(whisper):
    long_samples = speaker.say_with_pauses(speaker.sentences(30, seed=2), [10] * 30).samples
    long_seconds = len(long_samples) / RATE
    # At half the volume, the short file misses the encoder cache.
    short_wav = saved(speaker.say(SENTENCES[0]).samples / 2)
    positions = []
    with whisper.grpc_client() as client, ThreadPoolExecutor(1) as pool:
        long_chunks = client.transcribe(saved(long_samples, format="FLAC"), language="en")
        assert next(long_chunks).expected_seconds == long_seconds
        short = pool.submit(whisper.transcribe, short_wav)
        while not short.done():
            positions.append(next(long_chunks).position_seconds)
        long_chunks.close()
    assert normalized_words(short.result().text) == normalized_words(SENTENCES[0])
    assert positions[-1] < 0.7 * long_seconds


@pytest.mark.slow
def test_concurrent_transcriptions_match_sequential_ones_despite_preemption(whisper):
    files = []
    for num_sentences in (8, 1, 2, 6, 3):
        speech = speaker.say_with_pauses(SENTENCES[:num_sentences][::-1], [0.4] * num_sentences)
        files.append(saved(speech.samples))
    assert_concurrent_transcriptions_match_sequential(whisper, files)
