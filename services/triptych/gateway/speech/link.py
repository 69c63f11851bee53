"""What both realtime dialects stand on: the WebSocket on one side, and a live gRPC call on the other."""

import asyncio
import binascii
import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import WebSocket

from triptych.core.errors import invalid
from triptych.gateway.backends import Backend, Backends
from triptych.rpc.channels import CallOptions, send
from triptych.rpc.tensors import CHUNK_BYTES
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse, TranscriptionConfig

Json = dict[str, Any]
MAX_TRANSCRIPT_LENGTH = 1 << 20
"""The event that ends an endless utterance repeats only so much of it."""


class Link:
    def __init__(self, socket: WebSocket, backends: Backends, tasks: asyncio.TaskGroup) -> None:
        self.backends, self._socket, self._tasks = backends, socket, tasks
        self._call: Any = None
        self._reader: asyncio.Task[None] | None = None

    @property
    def is_calling(self) -> bool:
        return self._reader is not None

    async def tell(self, event: Json) -> None:
        await self._socket.send_text(json.dumps(event, separators=(",", ":")))

    async def check(self, backend: Backend, config: TranscriptionConfig) -> None:
        """On a call of its own, so that a refusal leaves the session as it was."""

        async def upload(call: Any) -> None:
            await send(call, TranscribeRequest(config=config))
            await call.done_writing()

        _ = [piece async for piece in backend.stream(_dial, upload)]

    async def call(
        self,
        backend: Backend,
        config: TranscriptionConfig,
        relay: Callable[[TranscribeResponse], Awaitable[None]],
    ) -> None:
        """If the call fails, so does the task group."""
        replica = await backend.choose()
        call = self._call = _dial(replica.channel, backend.call_options())

        async def read() -> None:
            with replica.track_call(call):
                async for piece in call:
                    await relay(piece)

        self._reader = self._tasks.create_task(read())
        self._reader.add_done_callback(lambda _: call.cancel())
        await self.send(TranscribeRequest(config=config))

    async def send(self, request: TranscribeRequest) -> None:
        await send(self._call, request)

    async def send_audio(self, audio: bytes) -> None:
        for start in range(0, len(audio), CHUNK_BYTES // 16):
            await self.send(TranscribeRequest(audio=audio[start : start + CHUNK_BYTES // 16]))

    async def finish(self) -> None:
        """Waits for the rest of the transcript."""
        assert self._reader
        await self._call.done_writing()
        await asyncio.wait([self._reader])
        self._reader = None


def _dial(channel: Any, options: CallOptions) -> Any:
    return InferenceServiceStub(channel).Transcribe(**options)


def audio_of(event: Json) -> bytes:
    try:
        return binascii.a2b_base64("".join(event["audio"].split()), strict_mode=True)
    except (KeyError, AttributeError, ValueError):
        raise invalid("audio", "it must be samples in base64") from None
