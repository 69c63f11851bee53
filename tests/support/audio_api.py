"""Clients of the audio routes: file transcription, and both protocols of /v1/realtime."""

import base64
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import websockets.sync.client

from support.processes import eventually
from triptych.client import audio

TRANSCRIPTION_COMPLETED = "conversation.item.input_audio_transcription.completed"


class AudioApi:
    """The audio routes of one speech model of a running server."""

    def __init__(self, server, model="model", model_index=0):
        self.server = server
        self.model = model
        self.model_index = model_index
        self.grpc_address = server.grpc_address(model_index)
        self.realtime_url = f"ws://127.0.0.1:{server.port}/v1/realtime"

    def grpc_client(self):
        return self.server.client(self.model_index)

    def transcribe(self, data, **options):
        """Uploads a file's bytes under a name that does not reveal its format."""
        return self.server.openai.audio.transcriptions.create(
            model=self.model, file=("blob", data), **options
        )

    def translate(self, data):
        return self.server.openai.audio.translations.create(model=self.model, file=data)

    @contextlib.contextmanager
    def openai_session(self, **input_settings):
        """Yields the official client's realtime connection, once the server has accepted the settings."""
        with self.server.openai.realtime.connect(model=self.model) as connection:
            assert connection.recv().type == "session.created"
            connection.session.update(session={"type": "transcription", "audio": {"input": input_settings}})
            assert connection.recv().type == "session.updated"
            yield connection

    @contextlib.contextmanager
    def vllm_session(self):
        """Yields a realtime session that speaks vLLM's protocol."""
        with websockets.sync.client.connect(self.realtime_url, max_queue=None) as socket:
            session = VllmSession(socket)
            assert session.receive().keys() >= {"type", "id", "created"}
            session.send("session.update", model=self.model)
            yield session


class VllmSession:
    """A WebSocket to /v1/realtime that exchanges the events of vLLM's protocol."""

    def __init__(self, socket):
        self._socket = socket

    def send(self, event_type, **fields):
        self._socket.send(json.dumps({"type": event_type} | fields))

    def receive(self):
        return json.loads(self._socket.recv())

    def transcribe(self, pcm, chunk_bytes=4096):
        """Sends one utterance and returns its text, after checking the deltas against the final event."""
        self.send("input_audio_buffer.commit")
        for chunk in base64_chunks(pcm, chunk_bytes):
            self.send("input_audio_buffer.append", audio=chunk)
        self.send("input_audio_buffer.commit", final=True)

        text = ""
        event = self.receive()
        while event["type"] == "transcription.delta":
            text += event["delta"]
            event = self.receive()
        assert event["type"] == "transcription.done"
        assert event["text"] == text
        assert event["usage"]["total_tokens"] > event["usage"]["completion_tokens"] > 0
        return text


def base64_chunks(data, chunk_bytes):
    starts = range(0, len(data), chunk_bytes)
    return [base64.b64encode(data[start : start + chunk_bytes]).decode() for start in starts]


def append_audio(connection, pcm, chunk_bytes=10**6):
    """Appends raw audio to the input buffer of the official client's realtime connection."""
    for chunk in base64_chunks(pcm, chunk_bytes):
        connection.input_audio_buffer.append(audio=chunk)


def receive_until(connection, event_type, count=1):
    """Returns all events up to the `count`th of `event_type`, each validated by the client's own model."""
    events = []
    while sum(event.type == event_type for event in events) < count:
        event = connection.recv()
        type(event).model_validate(event.to_dict())
        assert event.type != "error" or event_type == "error", event
        events.append(event)
    return events


def assert_concurrent_transcriptions_match_sequential(api, files):
    """Sends 32 requests at once: 24 valid, four that disconnect, and four with a corrupt file.

    The first file must be long enough to disconnect from, and the KV cache small enough to force preemption.
    """
    expected = [api.transcribe(file).text for file in files]
    assert len(set(expected)) == len(files)
    preemptions_before = api.server.counters("decoder")["preemptions"]

    def send_corrupt_file():
        with pytest.raises(openai.BadRequestError, match="file: "):
            api.transcribe(files[1][:20] + bytes(range(256)) * 99)

    def disconnect_after_first_text():
        with api.grpc_client() as client, contextlib.closing(client.transcribe(audio(files[0]))) as chunks:
            next(chunk for chunk in chunks if chunk.text)

    def send(request_index):
        if request_index % 8 == 3:
            send_corrupt_file()
        elif request_index % 8 == 6:
            disconnect_after_first_text()
        else:
            file_index = request_index % len(files)
            assert api.transcribe(files[file_index]).text == expected[file_index]

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(send, range(32)))
    eventually(api.server.is_idle)
    assert api.server.counters("decoder")["preemptions"] > preemptions_before
