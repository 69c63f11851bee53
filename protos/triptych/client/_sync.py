"""The blocking client."""

from collections.abc import Generator, Sequence
from typing import Any, Self, Unpack

import grpc

from triptych.client import _messages
from triptych.v1.content_pb2 import Audio, Image, Message
from triptych.v1.inference_pb2 import GenerateResponse, GetModelRequest, GetModelResponse, TranscribeResponse
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.tokenizer_pb2 import DetokenizeRequest
from triptych.v1.tokenizer_pb2_grpc import TokenizerServiceStub


class Client:
    """Talks to one model's gRPC port. Timeouts are in seconds, for the whole call."""

    def __init__(self, address: str = _messages.DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address)
        self._inference = InferenceServiceStub(self._channel)
        self._tokenizer = TokenizerServiceStub(self._channel)

    def generate(
        self,
        messages: str | Sequence[Message],
        *,
        cache_salt: str = "",
        timeout: float | None = None,
        **sampling: Unpack[_messages.Sampling],
    ) -> Generator[GenerateResponse]:
        """Answers a conversation, or one user's turn. Closing the generator cancels the request."""
        request = _messages.generate_request(messages, cache_salt, sampling)
        yield from _stream(self._inference.Generate(request, timeout=timeout))

    def transcribe(
        self,
        recording: Audio,
        *,
        language: str | None = None,
        temperature: float | None = None,
        timeout: float | None = None,
    ) -> Generator[TranscribeResponse]:
        requests = _messages.transcribe_requests(recording, language, temperature)
        yield from _stream(self._inference.Transcribe(requests, timeout=timeout))

    def encode(self, media: Image | Audio, *, timeout: float | None = None) -> _messages.Embeddings:
        call = self._inference.Encode(_messages.encode_request(media), timeout=timeout)
        return _messages.gather_embeddings(list(_stream(call)))

    def tokenize(self, prompt: str | Sequence[Message], *, timeout: float | None = None) -> list[int]:
        """The tokens of a raw text, or of the prompt that a conversation makes."""
        return list(self._tokenizer.Tokenize(_messages.tokenize_request(prompt), timeout=timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return self._tokenizer.Detokenize(DetokenizeRequest(token_ids=token_ids), timeout=timeout).text

    def get_model(self, *, timeout: float | None = None) -> GetModelResponse:
        return self._inference.GetModel(GetModelRequest(), timeout=timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stream(call: Any) -> Generator[Any]:
    try:
        yield from call
    finally:
        call.cancel()
