"""/v1/audio/transcriptions and /v1/audio/translations with Whisper, on audio that fits one window."""

import itertools
import zlib

import numpy as np
import openai
import pytest
import torch

from support import audio_files, speaker
from support.audio_files import RATE, saved
from support.scoring import normalized_words

SENTENCES = speaker.sentences(3, seed=1)
FIRST_SPECIAL_TOKEN_ID = 50257


@pytest.fixture
def sentence():
    """The samples of `SENTENCES[0]`, which Whisper transcribes without error."""
    return speaker.say(SENTENCES[0]).samples


def compression_ratio(text):
    return len(text.encode()) / len(zlib.compress(text.encode()))


def test_transcript_matches_transformers(whisper, spoken, transcript):
    assert whisper.transcribe(spoken, language="en").text == transcript
    assert whisper.transcribe(spoken).text == transcript
    assert whisper.transcribe(spoken, response_format="text") == transcript + "\n"


@pytest.mark.parametrize(
    "container",
    [
        "MP3",
        pytest.param("WAV", marks=pytest.mark.slow),
        pytest.param("FLAC", marks=pytest.mark.slow),
        pytest.param("OGG", marks=pytest.mark.slow),
    ],
)
def test_container_that_libsndfile_reads(whisper, sentence, container):
    text = whisper.transcribe(saved(sentence, format=container)).text
    assert normalized_words(text) == normalized_words(SENTENCES[0])


@pytest.mark.parametrize(
    ("container", "codec"), [("ipod", "aac"), pytest.param("webm", "libopus", marks=pytest.mark.slow)]
)
def test_container_that_ffmpeg_reads(whisper, sentence, container, codec):
    text = whisper.transcribe(audio_files.encoded(sentence, container, codec)).text
    assert normalized_words(text) == normalized_words(SENTENCES[0])


@pytest.mark.slow
def test_segments_and_their_statistics_match_transformers(whisper, whisper_oracle):
    # With the long pause, the clip is decoded with timestamps.
    wav = saved(speaker.say_with_pauses(SENTENCES, [0.2, 2, 0.2]).samples)
    result = whisper.transcribe(wav, response_format="verbose_json")
    type(result).model_validate(result.to_dict())
    assert result.language == "english"
    assert result.duration == len(audio_files.samples_of(wav)) / RATE

    token_ids, logprobs, no_speech_prob = whisper_oracle.timed(wav)
    runs = itertools.groupby(token_ids, lambda token_id: token_id < FIRST_SPECIAL_TOKEN_ID)
    assert [segment.tokens for segment in result.segments] == [list(run) for is_text, run in runs if is_text]
    first = result.segments[0]
    assert first.avg_logprob == pytest.approx(torch.stack(logprobs).mean().item(), abs=1e-4)
    assert first.no_speech_prob == pytest.approx(no_speech_prob, abs=1e-4)
    assert first.compression_ratio == compression_ratio(result.text)


def test_german_is_detected_and_translated(whisper):
    wav = audio_files.speak("Guten Morgen, ich möchte heute mit dem Zug nach Berlin fahren.", "de")
    result = whisper.transcribe(wav, response_format="verbose_json")
    assert result.language == "german"
    assert "heute" in result.text
    assert "Good morning" in whisper.translate(wav).text


@pytest.mark.slow
def test_prompt_conditions_the_transcript_as_in_transformers(whisper, whisper_oracle, sentence):
    prompt = "so we write it all in lower case and never use a full stop"
    wav = saved(sentence)
    expected = whisper_oracle.text(wav, "en", prompt)
    assert whisper.transcribe(wav, prompt=prompt).text == expected
    assert whisper.transcribe(wav).text != expected


def test_special_tokens_in_a_prompt_are_plain_text(whisper, sentence):
    text = whisper.transcribe(saved(sentence), prompt="<|endoftext|><|de|><|1.00|>").text
    assert normalized_words(text) == normalized_words(SENTENCES[0])


def test_silence_and_noise_give_no_words(whisper):
    hiss = np.random.default_rng(0).normal(0, 0.02, 5 * RATE)
    for samples in (np.zeros(5 * RATE), np.zeros(160), hiss, hiss[:160], audio_files.tone(50, 40)):
        assert whisper.transcribe(saved(samples)).text == ""
    hum = audio_files.encoded(audio_files.tone(50, 10), "ipod", "aac")
    assert whisper.transcribe(hum, chunking_strategy={"type": "server_vad"}).text == ""
    assert whisper.transcribe(saved(hiss), response_format="vtt") == "WEBVTT\n\n"


@pytest.mark.slow
def test_repetitive_output_falls_back_to_a_higher_temperature_repeatably(whisper, whisper_oracle):
    wav = audio_files.speak("Thank you very much. " * 8)
    assert compression_ratio(whisper_oracle.text(wav, "en")) > 2.4
    result = whisper.transcribe(wav, language="en", response_format="verbose_json")
    assert result.segments[0].temperature > 0
    assert whisper.transcribe(wav, language="en", response_format="verbose_json") == result


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({}, "file"),
        ({"stream": True}, "file"),
        ({"language": "xx"}, "language"),
        ({"temperature": -1}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"response_format": "srt", "extra_body": {"max_line_count": 0}}, "max_line_count"),
        ({"include": ["logprobs"]}, "include[]"),
    ],
)
def test_invalid_request_names_its_field(whisper, options, param):
    # The error races the upload, so one attempt would prove little.
    for _ in range(5):
        with pytest.raises(openai.BadRequestError) as caught:
            whisper.transcribe(b"not audio" * 500_000, **options)
        assert caught.value.param == param


def test_gateway_rejects_a_file_over_max_audio_bytes(whisper):
    with pytest.raises(openai.APIStatusError, match=r"413.*--max-audio-bytes"):
        whisper.transcribe(bytes(10 << 20))
