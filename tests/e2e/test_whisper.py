"""Files and live audio on real weights, with small pools, through the official client."""

import itertools
import json
import re
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import websockets.sync.client

from support import live, recordings, speaker
from support.live import COMPLETED, events_until, session, slices, transcribe
from support.models import WHISPER, folder_of
from support.oracle import SpeechOracle
from support.processes import TRIPTYCH, Pods, eventually
from support.recordings import RATE, pcm, saved
from support.scoring import time_errors, word_errors, words_of
from triptych.core.kv_cache_spec import KVCacheSpec, cdiv

TEXTS = speaker.sentences(12, seed=1)


@pytest.fixture(scope="module")
def running_pods(cpu_kernels):
    # Two requests fit at first, but not once both have grown.
    blocks = 2 * (cdiv(1500, cpu_kernels.block_size) + cdiv(64, cpu_kernels.block_size)) + 1
    flags = {
        "decoder": ["--kv-cache-memory-bytes", blocks * cpu_kernels.block_bytes(KVCacheSpec(6, 8, 64))],
        "encoder": ["--encoder-cache-bytes", "32MiB"],
        "tokenizer": ["--max-audio-bytes", "8MiB"],
    }
    with Pods(folder_of(WHISPER), **flags) as pods:
        yield pods.start_all()


@pytest.fixture(scope="module")
def oracle():
    return SpeechOracle(folder_of(WHISPER))


@pytest.fixture(scope="module")
def sentence():
    return speaker.say(TEXTS[0]).samples


@pytest.fixture(scope="module")
def meeting():
    """Two minutes, with phrases at known offsets."""
    return speaker.talk(TEXTS, [7, 1, 0.5, 12, 2, 0.5, 0.6, 33, 1, 4, 0.5, 9])


def same_words(one, other):
    return words_of(one) == words_of(other)


def test_one_sentence_in_any_container_has_one_transcript(pods, sentence):
    files = [saved(sentence, format=each) for each in ("WAV", "FLAC", "MP3", "OGG")]
    files += [recordings.encoded(sentence, "ipod", "aac"), recordings.encoded(sentence, "webm", "libopus")]
    assert [words_of(transcribe(pods, each).text) for each in files] == [words_of(TEXTS[0])] * 6


def test_segments_and_their_figures_are_transformers(pods, oracle):
    wav = saved(speaker.talk(TEXTS[:3], [0.2] * 3).samples)
    answer = transcribe(pods, wav, response_format="verbose_json")
    type(answer).model_validate(answer.to_dict())
    tokens, logprobs, no_speech = oracle.timed(wav)
    texts = [list(run) for is_text, run in itertools.groupby(tokens, lambda token: token < 50257) if is_text]
    assert [segment.tokens for segment in answer.segments] == texts
    first, text = answer.segments[0], answer.text.encode()
    assert first.avg_logprob == pytest.approx(torch.stack(logprobs).mean().item(), abs=1e-4)
    assert first.no_speech_prob == pytest.approx(no_speech, abs=1e-4)
    assert first.compression_ratio == len(text) / len(zlib.compress(text))
    assert (answer.language, answer.duration) == ("english", len(recordings.samples_of(wav)) / RATE)


def test_german_is_detected_and_can_be_translated(pods):
    wav = recordings.speak("Guten Morgen, ich möchte heute mit dem Zug nach Berlin fahren.", "de")
    answer = transcribe(pods, wav, response_format="verbose_json")
    assert (answer.language, "heute" in answer.text) == ("german", True)
    assert "Good morning" in pods.openai.audio.translations.create(model="model", file=wav).text


def test_a_prompt_guides_the_text_and_stays_text(pods, oracle, sentence):
    prompt, wav = "so we write it all in lower case and never use a full stop", saved(sentence)
    assert (
        transcribe(pods, wav, prompt=prompt).text
        == oracle.text(wav, "en", prompt)
        != transcribe(pods, wav).text
    )
    assert same_words(transcribe(pods, wav, prompt="<|endoftext|><|de|><|1.00|>").text, TEXTS[0])


def test_a_long_recording_does_not_drift_in_any_format(pods, meeting):
    wav = saved(meeting.samples)
    timed = transcribe(pods, wav, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert word_errors(meeting.text, timed.text) <= 2
    errors = time_errors(meeting.words, [(each.word, each.start, each.end) for each in timed.words])
    assert len(errors) > len(meeting.words)
    assert errors.max() <= 0.3

    events = list(transcribe(pods, wav, stream=True))
    assert [event.type for event in events] == ["transcript.text.delta"] * (len(events) - 1) + [
        "transcript.text.done"
    ]
    assert len(events) > 3
    assert "".join(event.delta for event in events[:-1]) == events[-1].text == timed.text
    for format in ("srt", "vtt"):
        cues = re.findall(
            r"00:(\d\d):([\d,.]{6}) --> .*\n(.*)", transcribe(pods, wav, response_format=format)
        )
        assert " ".join(text for _, _, text in cues) == timed.text
        starts = [60 * int(minutes) + float(seconds.replace(",", ".")) for minutes, seconds, _ in cues]
        assert starts == pytest.approx([segment.start for segment in timed.segments], abs=0.5)


def test_no_word_is_lost_or_doubled_where_there_is_no_pause(pods):
    speech = speaker.say(" ".join(speaker.sentences(14, seed=1)).replace(".", ""))
    assert len(speech.samples) > 45 * RATE
    timed = transcribe(
        pods, saved(speech.samples), response_format="verbose_json", timestamp_granularities=["word"]
    )
    assert len({segment.seek for segment in timed.segments}) > 1
    assert len(words_of(timed.text)) == len(speech.words)
    assert all(one.end <= other.start for one, other in itertools.pairwise(timed.words))


def test_silence_and_noise_give_no_words(pods):
    hiss = np.random.default_rng(0).normal(0, 0.02, 5 * RATE)
    for samples in (np.zeros(5 * RATE), np.zeros(160), hiss, hiss[:160], recordings.tone(50, 40)):
        assert transcribe(pods, saved(samples)).text == ""
    hum = recordings.encoded(recordings.tone(50, 10), "ipod", "aac")
    assert transcribe(pods, hum, chunking_strategy={"type": "server_vad"}).text == ""
    assert transcribe(pods, saved(hiss), response_format="vtt") == "WEBVTT\n\n"


def test_a_decode_that_loops_is_retried_at_a_higher_temperature(pods, oracle):
    wav = recordings.speak("Thank you very much. " * 8)
    looping = oracle.text(wav, "en").encode()
    assert len(looping) / len(zlib.compress(looping)) > 2.4
    answers = [transcribe(pods, wav, language="en", response_format="verbose_json") for _ in range(2)]
    assert answers[0] == answers[1]
    assert answers[0].segments[0].temperature > 0


def test_a_long_file_does_not_starve_a_short_one(pods, sentence):
    long = speaker.talk(speaker.sentences(30, seed=2), [10] * 30)
    with pods.client() as client, ThreadPoolExecutor(1) as pool:
        pieces, seen = client.transcribe(saved(long.samples, format="FLAC"), language="en"), []
        assert next(pieces).expected_seconds == len(long.samples) / RATE
        short = pool.submit(transcribe, pods, saved(sentence / 2))
        while not short.done():
            seen.append(next(pieces).position_seconds)
        pieces.close()
    assert same_words(short.result().text, TEXTS[0])
    assert seen[-1] < len(long.samples) / RATE * 0.7


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({}, "file"),
        ({"stream": True}, "file"),
        ({"language": "xx"}, "language"),
        ({"temperature": -1}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"include": ["logprobs"]}, "include[]"),
    ],
)
def test_a_bad_transcription_names_its_field(pods, options, param):
    # The refusal races the upload, so once would prove little.
    for _ in range(5):
        with pytest.raises(openai.BadRequestError) as refusal:
            transcribe(pods, b"not audio" * 500_000, **options)
        assert refusal.value.param == param


def test_too_large_a_file_is_a_413(pods):
    with pytest.raises(openai.APIStatusError, match=r"413.*--max-audio-bytes"):
        transcribe(pods, bytes(9 << 20))


def test_a_crowd(pods):
    talks = [speaker.talk(TEXTS[:count][::-1], [0.4] * count) for count in (8, 1, 2, 6, 3)]
    live.assert_a_crowd_gets_its_own_answers(pods, [saved(each.samples) for each in talks])


def test_the_command_line_shows_progress_and_writes_subtitles(pods, sentence, tmp_path):
    (tmp_path / "[a].wav").write_bytes(wav := saved(sentence))
    command = [TRIPTYCH, "transcribe", "[a].wav", "-o", "a.SRT", "--address", pods.address]
    run = subprocess.run(command, cwd=tmp_path, env={"TTY_COMPATIBLE": "1"}, capture_output=True, text=True)
    assert (run.returncode, run.stdout, "100%" in run.stderr, "[a].wav" in run.stderr) == (0, "", True, True)
    assert (tmp_path / "a.SRT").read_text() == transcribe(pods, wav, response_format="srt")


def test_pauses_end_utterances(pods):
    speech = speaker.talk(TEXTS[:2], [1, 2])
    with session(pods, transcription={"language": "en"}) as connection:
        for piece in slices(pcm(np.pad(speech.samples, (0, RATE)), 24_000), 4801):
            connection.input_audio_buffer.append(audio=piece)
        events = events_until(connection, COMPLETED, 2)
    items = [event.item_id for event in events if event.type == COMPLETED]
    for item, text in zip(items, TEXTS, strict=False):
        started, stopped, committed, *deltas, done = [
            each for each in events if getattr(each, "item_id", "") == item
        ]
        assert "".join(each.delta for each in deltas) == done.transcript
        assert same_words(done.transcript, text)
    assert committed.previous_item_id == items[0]
    second_start = speech.words[len(TEXTS[0].split())][1]
    assert started.audio_start_ms / 1000 == pytest.approx(second_start - 0.3, abs=0.15)
    assert stopped.audio_end_ms / 1000 == pytest.approx(speech.words[-1][2] + 0.5, abs=0.15)


@pytest.mark.parametrize(("format", "subtype"), [("audio/pcmu", "ULAW"), ("audio/pcma", "ALAW")])
def test_a_call_is_cleared_and_committed_by_hand(pods, sentence, format, subtype):
    with session(pods, format={"type": format}, turn_detection=None) as connection:
        buffer = connection.input_audio_buffer
        buffer.append(audio=slices(pcm(speaker.say(TEXTS[1]).samples, 8000, subtype), 10**6)[0])
        buffer.clear()
        buffer.append(audio=slices(pcm(sentence, 8000, subtype), 10**6)[0])
        buffer.commit()
        events = events_until(connection, COMPLETED)
    assert events[0].type == "input_audio_buffer.cleared"
    assert word_errors(TEXTS[0], events[-1].transcript) <= 1
    assert events[-1].usage.seconds == pytest.approx(len(sentence) / RATE, abs=0.001)


def test_a_bad_event_gets_an_error_and_changes_nothing(pods, sentence):
    def update(**settings):
        return {"type": "session.update", "session": {"type": "transcription", "audio": {"input": settings}}}

    bad = {
        "language": update(transcription={"language": "xx"}, format={"type": "audio/pcmu"}),
        "model": update(transcription={"model": "other"}),
        "threshold": update(turn_detection={"type": "server_vad", "threshold": 7}),
        "session.audio.input.turn_detection.type": update(turn_detection={"type": "semantic_vad"}),
        "audio": {"type": "input_audio_buffer.append", "audio": "?"},
        "type": {"type": "response.create"},
    }
    with session(pods, turn_detection=None) as connection:
        connection.input_audio_buffer.commit()
        assert connection.recv().error.code == "input_audio_buffer_commit_empty"
        connection.input_audio_buffer.append(audio=slices(pcm(sentence[:RATE], 24_000), 10**6)[0])
        for param, event in bad.items():
            connection.send(event | {"event_id": "mine"})
            [answer] = events_until(connection, "error")
            assert (answer.error.param, answer.error.event_id) == (param, "mine")
        connection.input_audio_buffer.append(audio=slices(pcm(sentence[RATE:], 24_000), 10**6)[0])
        connection.input_audio_buffer.commit()
        assert same_words(events_until(connection, COMPLETED)[-1].transcript, TEXTS[0])


def test_vllms_dialect(pods):
    speech = speaker.talk(TEXTS[:2], [0, 1])
    with live.vllm_session(pods) as (send, events):
        assert same_words(live.vllm_transcript(send, events, pcm(speech.samples)), speech.text)
        send("nonsense")
        assert "nonsense" in next(events)["error"]


def test_a_refused_first_event_settles_no_dialect(pods):
    with pods.openai.realtime.connect() as connection:
        connection.send({"type": "session.update", "model": "other"})
        connection.session.update(
            session={"type": "transcription", "audio": {"input": {"transcription": None}}}
        )
        assert [connection.recv().type for _ in range(3)] == ["session.created", "error", "session.updated"]


def test_another_sites_page_may_not_connect(pods):
    url = f"ws://127.0.0.1:{pods.port}/v1/realtime"
    with pytest.raises(websockets.InvalidStatus, match="403"):
        websockets.sync.client.connect(url, origin="https://other.example")
    with websockets.sync.client.connect(url, origin=pods.url, subprotocols=["realtime"]) as socket:
        assert (socket.subprotocol, json.loads(socket.recv())["type"]) == ("realtime", "session.created")
        socket.send(b"\xff")
        assert "not JSON" in json.loads(socket.recv())["error"]["message"]
    eventually(pods.is_idle)
