"""Clients of the audio routes, and a crowd of them."""

import base64
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import websockets.sync.client

from support.processes import eventually
from triptych.client import audio

COMPLETED = "conversation.item.input_audio_transcription.completed"


def transcribe(server, data, **options):
    return server.openai.audio.transcriptions.create(model="model", file=("blob", data), **options)


def slices(data, size):
    return [base64.b64encode(data[start : start + size]).decode() for start in range(0, len(data), size)]


@contextlib.contextmanager
def session(server, **settings):
    """The official client's connection, once `settings` have been accepted."""
    with server.openai.realtime.connect(model="model") as connection:
        assert connection.recv().type == "session.created"
        connection.session.update(session={"type": "transcription", "audio": {"input": settings}})
        assert connection.recv().type == "session.updated"
        yield connection


def events_until(connection, kind, count=1):
    """Each is checked against the client's own type for it."""
    events = []
    while sum(event.type == kind for event in events) < count:
        events.append(event := connection.recv())
        type(event).model_validate(event.to_dict())
        assert event.type != "error" or kind == "error", event
    return events


@contextlib.contextmanager
def vllm_session(server):
    """Gives a function that sends an event, and the events that come."""
    with websockets.sync.client.connect(
        f"ws://127.0.0.1:{server.port}/v1/realtime", max_queue=None
    ) as socket:
        events = map(json.loads, socket)
        assert next(events).keys() >= {"type", "id", "created"}
        socket.send(json.dumps({"type": "session.update", "model": "model"}))
        yield lambda kind, **fields: socket.send(json.dumps({"type": kind} | fields)), events


def vllm_transcript(send, events, pcm, size=4096):
    send("input_audio_buffer.commit")
    for piece in slices(pcm, size):
        send("input_audio_buffer.append", audio=piece)
    send("input_audio_buffer.commit", final=True)
    deltas = ""
    while (event := next(events))["type"] == "transcription.delta":
        deltas += event["delta"]
    assert (event["type"], event["text"]) == ("transcription.done", deltas)
    assert event["usage"]["total_tokens"] > event["usage"]["completion_tokens"] > 0
    return deltas


def assert_a_crowd_gets_its_own_answers(pods, files):
    """32 at once: 24 good, four that hang up, and four corrupt. The first file must be long."""
    alone = [transcribe(pods, each).text for each in files]
    assert len(set(alone)) == len(files)
    preemptions = pods.counters("decoder")["preemptions"]

    def caller(number):
        if number % 8 == 3:
            with pytest.raises(openai.BadRequestError, match="file: "):
                transcribe(pods, files[1][:20] + bytes(range(256)) * 99)
        elif number % 8 == 6:
            with pods.client() as client, contextlib.closing(client.transcribe(audio(files[0]))) as pieces:
                next(piece for piece in pieces if piece.text)
        else:
            assert transcribe(pods, files[number % len(files)]).text == alone[number % len(files)]

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(caller, range(32)))
    eventually(pods.is_idle)
    assert pods.counters("decoder")["preemptions"] > preemptions
    assert all(command.process.poll() is None for command in pods.commands.values())
