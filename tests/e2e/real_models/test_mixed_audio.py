"""Whisper on audio with more than one voice in one language: quiet speakers, music, tones and languages."""

import base64

import pytest

from support import audio_files, speaker
from support.audio_api import TRANSCRIPTION_COMPLETED, append_audio, receive_until
from support.audio_files import RATE, joined, pcm, ringing, saved, tune
from support.cues import parse_cues
from support.scoring import count_word_errors, normalized_words

SENTENCES = speaker.sentences(8, seed=1)
SPANISH = "Buenos días a todos. Hoy vamos a hablar de la historia de nuestra ciudad."


def english(*indices):
    return speaker.say_with_pauses(
        [SENTENCES[index] for index in indices], [0] + [0.4] * len(indices[1:])
    ).samples


def text_of(*indices):
    return " ".join(SENTENCES[index] for index in indices)


def spoken_in(voice, text):
    return audio_files.samples_of(audio_files.speak(text, voice))


def verbose(whisper, samples, **options):
    return whisper.transcribe(saved(samples), response_format="verbose_json", **options)


def text_in(language, result):
    return "".join(segment.text for segment in result.segments if segment.language == language)


def test_quiet_second_speaker_is_heard(whisper):
    wav = saved(joined(english(3), 4, english(0) / 20))
    assert count_word_errors(text_of(3, 0), whisper.transcribe(wav, language="en").text) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("pause", "level"), [(0.5, 1), (5, 1 / 20)])
def test_every_format_and_route_gives_the_same_words(server, whisper, pause, level):
    samples = joined(english(3), pause, level * english(0))
    wav = saved(samples)
    text = whisper.transcribe(wav).text
    assert count_word_errors(text_of(3, 0), text) == 0

    result = verbose(whisper, samples)
    assert result.text == text
    assert [segment.start for segment in result.segments] == pytest.approx(
        [0, len(english(3)) / RATE + pause], abs=0.3
    )
    assert " ".join(cue.text for cue in parse_cues(whisper.transcribe(wav, response_format="vtt"))) == text
    assert list(whisper.transcribe(wav, stream=True))[-1].text == text
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}
    messages = [{"role": "user", "content": [part]}]
    chat = server.openai.chat.completions.create(model=whisper.model, messages=messages)
    assert chat.choices[0].message.content == text
    with whisper.vllm_session() as session:
        # This protocol cuts at the pause, which can change a spelling.
        assert count_word_errors(text, session.transcribe(pcm(audio_files.samples_of(wav)))) == 0


@pytest.mark.parametrize("seconds", [8, pytest.param(36, marks=pytest.mark.slow)])
def test_tune_before_speech_gives_no_words_and_no_language(whisper, seconds):
    result = verbose(whisper, joined(tune(seconds), english(3)))
    assert result.language == "english"
    assert count_word_errors(text_of(3), result.text) == 0
    assert result.segments[0].start == pytest.approx(seconds, abs=0.4)


@pytest.mark.slow
def test_tune_between_and_after_speech_gives_no_words(whisper):
    result = verbose(whisper, joined(english(3), tune(8), english(0), tune(10, seed=1)), language="en")
    assert count_word_errors(text_of(3, 0), result.text) == 0
    assert result.segments[-1].start == pytest.approx(len(english(3)) / RATE + 8, abs=0.4)


@pytest.mark.slow
def test_whispering_that_the_detector_misses_is_kept(whisper):
    text = whisper.transcribe(audio_files.speak(SENTENCES[0], "en-us+whisper")).text
    assert count_word_errors(SENTENCES[0], text) <= 2


def test_first_subtitle_starts_with_the_speech_after_a_ringing_tone(whisper):
    wav = saved(joined(ringing(12), english(3)))
    [cue] = parse_cues(whisper.transcribe(wav, language="en", response_format="srt"))
    assert cue.start == pytest.approx(12, abs=0.2)
    assert count_word_errors(text_of(3), cue.text) == 0


@pytest.mark.parametrize(
    "indices",
    [pytest.param([0], id="one window"), pytest.param(range(8), id="two windows", marks=pytest.mark.slow)],
)
def test_each_language_is_written_as_it_is_spoken(whisper, indices):
    result = verbose(whisper, joined(english(*indices), 1, spoken_in("es", SPANISH)))
    assert result.language == "english"
    assert count_word_errors(text_of(*indices), text_in("english", result)) <= len(indices) // 4
    assert count_word_errors(SPANISH, text_in("spanish", result)) <= 2


@pytest.mark.slow
def test_given_language_is_obeyed_and_translation_covers_both(whisper):
    samples = joined(english(0), 1, spoken_in("es", SPANISH))
    assert {segment.language for segment in verbose(whisper, samples, language="es").segments} == {"spanish"}
    words = normalized_words(whisper.translate(saved(samples)).text)
    assert {"teacher", "today"} <= set(words)


@pytest.mark.slow
def test_short_window_does_not_change_the_language(whisper):
    short = spoken_in("es", "Sí, claro.")
    long = spoken_in("es", SPANISH)
    assert verbose(whisper, short).language != "spanish"
    result = verbose(whisper, joined(short, 30, long, 30, short))
    assert result.segments[0].end < 2 < 60 < result.segments[-1].start
    assert {segment.language for segment in result.segments} == {"spanish"}

    with whisper.grpc_client() as client:
        chunks = client.transcribe_live([pcm(joined(long, 2, short, 2, english(0)))])
        languages = [chunk.summary.language for chunk in chunks if chunk.HasField("summary")]
    assert languages[-3:] == ["es", "es", "en"]


@pytest.mark.slow
def test_live_tune_gives_an_empty_transcript(whisper):
    with whisper.openai_session(turn_detection=None) as connection:
        append_audio(connection, pcm(tune(6), 24_000))
        connection.input_audio_buffer.commit()
        assert receive_until(connection, TRANSCRIPTION_COMPLETED)[-1].transcript == ""
