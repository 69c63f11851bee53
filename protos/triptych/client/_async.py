"""The asyncio client."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Sequence
from typing import Any, Self, Unpack

import grpc

from triptych.client import _messages
from triptych.client._connection import DEFAULT_ADDRESS, CaFile, credentials, key_metadata
from triptych.v1.content_pb2 import Audio, ChatOptions, Image, Message
from triptych.v1.inference_pb2 import (
    GenerateResponse,
    GetModelRequest,
    GetModelResponse,
    RawPrompt,
    StructuredOutput,
)
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.tokenizer_pb2 import DetokenizeRequest
from triptych.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse


class AsyncClient:
    """`Client` for asyncio. Make it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: CaFile = None,
    ) -> None:
        trust = credentials(tls, ca_file)
        self._channel = (
            grpc.aio.secure_channel(address, trust) if trust else grpc.aio.insecure_channel(address)
        )
        self._metadata = key_metadata(api_key)
        self._inference = InferenceServiceStub(self._channel)
        self._tokenizer = TokenizerServiceStub(self._channel)

    def generate(
        self,
        prompt: str | Sequence[Message] | RawPrompt,
        *,
        chat: ChatOptions | None = None,
        structured_output: StructuredOutput | None = None,
        cache_salt: str = "",
        timeout: float | None = None,
        **sampling: Unpack[_messages.Sampling],
    ) -> AsyncGenerator[GenerateResponse]:
        return self._stream(
            self._inference.Generate,
            _messages.generate_request(
                prompt, sampling, chat=chat, structured_output=structured_output, cache_salt=cache_salt
            ),
            timeout,
        )

    def transcribe(
        self,
        audio: Audio | _messages.File,
        *,
        timeout: float | None = None,
        **options: Unpack[_messages.Transcription],
    ) -> AsyncGenerator[TranscribeResponse]:
        return self._stream(
            self._inference.Transcribe, _messages.transcribe_requests(audio, options), timeout
        )

    def transcribe_live(
        self,
        samples: AsyncIterable[bytes],
        *,
        sample_rate: int = 16_000,
        pause_detection: bool = True,
        timeout: float | None = None,
        **options: Unpack[_messages.Transcription],
    ) -> AsyncGenerator[TranscribeResponse]:
        config = _messages.live_config(sample_rate, pause_detection, options)

        async def requests() -> AsyncGenerator[TranscribeRequest]:
            yield config
            async for data in samples:
                yield TranscribeRequest(audio=bytes(data))

        return self._stream(self._inference.Transcribe, requests(), timeout)

    async def encode(
        self, media: Image | Audio, *, mm_processor_kwargs: str = "", timeout: float | None = None
    ) -> _messages.Embeddings:
        pieces = self._stream(
            self._inference.Encode, _messages.encode_request(media, mm_processor_kwargs), timeout
        )
        return _messages.gather_embeddings([piece async for piece in pieces])

    async def tokenize(
        self,
        prompt: str | Sequence[Message] | RawPrompt,
        *,
        chat: ChatOptions | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        return list(
            (
                await self._tokenizer.Tokenize(
                    _messages.tokenize_request(prompt, chat), timeout=timeout, metadata=self._metadata
                )
            ).token_ids
        )

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return (
            await self._tokenizer.Detokenize(
                DetokenizeRequest(token_ids=token_ids), timeout=timeout, metadata=self._metadata
            )
        ).text

    async def get_model(self, *, timeout: float | None = None) -> GetModelResponse:
        return await self._inference.GetModel(GetModelRequest(), timeout=timeout, metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _stream(
        self, method: Callable[..., Any], request: Any, timeout: float | None
    ) -> AsyncGenerator[Any]:
        call = method(request, timeout=timeout, metadata=self._metadata)
        try:
            async for response in call:
                yield response
        finally:
            call.cancel()
