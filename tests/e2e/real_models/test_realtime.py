"""/v1/realtime with Whisper, in OpenAI's protocol and in vLLM's."""

import json

import numpy as np
import pytest
import websockets.sync.client

from support import speaker
from support.audio_api import TRANSCRIPTION_COMPLETED, append_audio, receive_until
from support.audio_files import RATE, pcm
from support.scoring import count_word_errors, normalized_words

SENTENCES = speaker.sentences(2, seed=1)
DEFAULT_SAMPLE_RATE = 24_000
TELEPHONE_SAMPLE_RATE = 8000


@pytest.fixture
def sentence():
    """The samples of `SENTENCES[0]`, which Whisper transcribes without error."""
    return speaker.say(SENTENCES[0]).samples


def session_update(**input_settings):
    return {
        "type": "session.update",
        "session": {"type": "transcription", "audio": {"input": input_settings}},
    }


def events_of_item(events, item_id):
    return [event for event in events if getattr(event, "item_id", None) == item_id]


def test_server_vad_ends_an_utterance_at_each_pause(whisper):
    speech = speaker.say_with_pauses(SENTENCES, [1, 2])
    with_final_pause = np.pad(speech.samples, (0, RATE))
    with whisper.openai_session(transcription={"language": "en"}) as connection:
        # With an odd size, chunks end in the middle of a sample.
        append_audio(connection, pcm(with_final_pause, DEFAULT_SAMPLE_RATE), chunk_bytes=4801)
        events = receive_until(connection, TRANSCRIPTION_COMPLETED, count=2)

    item_ids = [event.item_id for event in events if event.type == TRANSCRIPTION_COMPLETED]
    for item_id, text in zip(item_ids, SENTENCES, strict=True):
        _started, _stopped, _committed, *deltas, completed = events_of_item(events, item_id)
        assert "".join(event.delta for event in deltas) == completed.transcript
        assert normalized_words(completed.transcript) == normalized_words(text)

    speech_started, speech_stopped, committed = events_of_item(events, item_ids[1])[:3]
    assert committed.previous_item_id == item_ids[0]
    _, start, _ = speech.words[len(SENTENCES[0].split())]
    _, _, end = speech.words[-1]
    # By default an utterance includes 0.3 s before its speech, and 0.5 s of silence after it.
    assert speech_started.audio_start_ms / 1000 == pytest.approx(start - 0.3, abs=0.15)
    assert speech_stopped.audio_end_ms / 1000 == pytest.approx(end + 0.5, abs=0.15)


@pytest.mark.parametrize(
    ("audio_format", "subtype"),
    [("audio/pcmu", "ULAW"), pytest.param("audio/pcma", "ALAW", marks=pytest.mark.slow)],
)
def test_telephone_audio_is_cleared_and_committed_manually(whisper, sentence, audio_format, subtype):
    discarded = speaker.say(SENTENCES[1]).samples
    with whisper.openai_session(format={"type": audio_format}, turn_detection=None) as connection:
        append_audio(connection, pcm(discarded, TELEPHONE_SAMPLE_RATE, subtype))
        connection.input_audio_buffer.clear()
        append_audio(connection, pcm(sentence, TELEPHONE_SAMPLE_RATE, subtype))
        connection.input_audio_buffer.commit()
        events = receive_until(connection, TRANSCRIPTION_COMPLETED)
    assert events[0].type == "input_audio_buffer.cleared"
    assert count_word_errors(SENTENCES[0], events[-1].transcript) <= 1
    assert events[-1].usage.seconds == pytest.approx(len(sentence) / RATE, abs=0.001)


def test_invalid_event_gets_an_error_and_changes_nothing(whisper, sentence):
    invalid_events_by_param = {
        "language": session_update(transcription={"language": "xx"}, format={"type": "audio/pcmu"}),
        "model": session_update(transcription={"model": "other"}),
        "threshold": session_update(turn_detection={"type": "server_vad", "threshold": 7}),
        "session.audio.input.turn_detection.type": session_update(turn_detection={"type": "semantic_vad"}),
        "audio": {"type": "input_audio_buffer.append", "audio": "?"},
        "type": {"type": "response.create"},
    }
    with whisper.openai_session(turn_detection=None) as connection:
        connection.input_audio_buffer.commit()
        assert connection.recv().error.code == "input_audio_buffer_commit_empty"

        append_audio(connection, pcm(sentence[:RATE], DEFAULT_SAMPLE_RATE))
        for param, event in invalid_events_by_param.items():
            connection.send(event | {"event_id": "mine"})
            [reply] = receive_until(connection, "error")
            assert reply.error.param == param
            assert reply.error.event_id == "mine"
        append_audio(connection, pcm(sentence[RATE:], DEFAULT_SAMPLE_RATE))
        connection.input_audio_buffer.commit()
        *_, completed = receive_until(connection, TRANSCRIPTION_COMPLETED)
    assert normalized_words(completed.transcript) == normalized_words(SENTENCES[0])


def test_vllm_protocol(whisper):
    speech = speaker.say_with_pauses(SENTENCES, [0, 1])
    with whisper.vllm_session() as session:
        assert normalized_words(session.transcribe(pcm(speech.samples))) == normalized_words(speech.text)
        session.send("nonsense")
        assert "nonsense" in session.receive()["error"]


def test_rejected_first_event_does_not_choose_the_protocol(server):
    with server.openai.realtime.connect() as connection:
        connection.send({"type": "session.update", "model": "other"})
        connection.send(session_update(transcription=None))
        assert [connection.recv().type for _ in range(3)] == ["session.created", "error", "session.updated"]


def test_page_of_another_origin_may_not_connect(whisper):
    with pytest.raises(websockets.InvalidStatus, match="403"):
        websockets.sync.client.connect(whisper.realtime_url, origin="https://other.example")


def test_page_of_the_same_origin_connects_and_a_binary_frame_gets_an_error(server, whisper):
    url = whisper.realtime_url
    with websockets.sync.client.connect(url, origin=server.url, subprotocols=["realtime"]) as socket:
        assert socket.subprotocol == "realtime"
        assert json.loads(socket.recv())["type"] == "session.created"
        socket.send(b"\xff")
        assert "not JSON" in json.loads(socket.recv())["error"]["message"]
