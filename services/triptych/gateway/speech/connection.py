"""A realtime client's WebSocket and its live `Transcribe` call, which OpenAI's and vLLM's events both use."""

import asyncio
import binascii
import json
import string
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from fastapi import WebSocket

from triptych.core.errors import invalid
from triptych.core.sizes import KIB
from triptych.gateway.calls import call_with_failover
from triptych.gateway.protocol import JsonObject
from triptych.gateway.remote_models import RemoteModel
from triptych.rpc.channels import CallOptions, send
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse, TranscriptionConfig

MAX_TRANSCRIPT_LENGTH = 1 << 20
"""The most characters that are kept for the event that ends an utterance. A longer one loses its start."""
_AUDIO_CHUNK_BYTES = 64 * KIB
"""The most live audio that goes in one gRPC message."""
_WHITESPACE = string.whitespace.encode()


class RealtimeConnection:
    """Sends events to one WebSocket client, and holds at most one live `Transcribe` call for it."""

    def __init__(self, websocket: WebSocket, tasks: asyncio.TaskGroup) -> None:
        """The call's responses are read by a task in `tasks`, so a failed call fails that group."""
        self._websocket = websocket
        self._tasks = tasks
        self._call: Any = None
        self._reader_task: asyncio.Task[None] | None = None

    @property
    def has_call(self) -> bool:
        """Whether a live call has been started and not yet finished."""
        return self._reader_task is not None

    async def send_event(self, event: JsonObject) -> None:
        """Sends an event to the WebSocket client."""
        await self._websocket.send_text(json.dumps(event, separators=(",", ":")))

    async def start_call(
        self,
        model: RemoteModel,
        config: TranscriptionConfig,
        on_response: Callable[[TranscribeResponse], Awaitable[None]],
    ) -> None:
        """Starts the live call on a tokenizer of `model`. The call has no failover."""
        replica = await model.choose_replica()
        call = start_transcribe(replica.channel, model.call_options())

        async def read_responses() -> None:
            with replica.track_call(call):
                async for response in call:
                    await on_response(response)

        self._call = call
        self._reader_task = self._tasks.create_task(read_responses())
        self._reader_task.add_done_callback(lambda _: call.cancel())
        await self.send_request(TranscribeRequest(config=config))

    async def send_request(self, request: TranscribeRequest) -> None:
        """Sends a message to the tokenizer on the live call."""
        await send(self._call, request)

    async def send_audio(self, audio: bytes) -> None:
        """Sends samples to the tokenizer on the live call."""
        for start in range(0, len(audio), _AUDIO_CHUNK_BYTES):
            await self.send_request(TranscribeRequest(audio=audio[start : start + _AUDIO_CHUNK_BYTES]))

    async def finish_call(self) -> None:
        """Ends the live call's audio, and waits for the rest of the transcript."""
        assert self._reader_task
        await self._call.done_writing()
        await asyncio.wait([self._reader_task])
        self._reader_task = None


def start_transcribe(channel: grpc.aio.Channel, options: CallOptions) -> Any:
    """Starts a `Transcribe` call on a channel, and returns the call object."""
    return InferenceServiceStub(channel).Transcribe(**options)


async def validate_config(model: RemoteModel, config: TranscriptionConfig) -> None:
    """Raises if the tokenizer refuses `config`. A separate call tries it, so a live call is not harmed."""

    async def send_config(call: Any) -> None:
        await send(call, TranscribeRequest(config=config))
        await call.done_writing()

    async for _ in call_with_failover(model, start_transcribe, send_config):
        pass


def decode_audio(event: JsonObject) -> bytes:
    """Returns the samples in an append event's base64 `audio`, or raises `InvalidRequest`."""
    try:
        without_whitespace = event["audio"].encode("ascii").translate(None, _WHITESPACE)
        return binascii.a2b_base64(without_whitespace, strict_mode=True)
    except (KeyError, AttributeError, ValueError):
        raise invalid("audio", "it must be samples in base64") from None
