"""The blocking client."""

import itertools
from collections.abc import Generator, Iterable, Sequence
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


class Client:
    """Talks to one model's gRPC port. Timeouts are in seconds, for the whole call.

    `tls` trusts the usual authorities; `ca_file` also turns TLS on, and trusts its certificates instead.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: CaFile = None,
    ) -> None:
        trust = credentials(tls, ca_file)
        self._channel = grpc.secure_channel(address, trust) if trust else grpc.insecure_channel(address)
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
    ) -> Generator[GenerateResponse]:
        """Answers a conversation or one user's turn, or continues a raw prompt.

        Closing the generator cancels the request."""
        request = _messages.generate_request(
            prompt, sampling, chat=chat, structured_output=structured_output, cache_salt=cache_salt
        )
        yield from _stream(self._inference.Generate(request, timeout=timeout, metadata=self._metadata))

    def transcribe(
        self,
        audio: Audio | _messages.File,
        *,
        timeout: float | None = None,
        **options: Unpack[_messages.Transcription],
    ) -> Generator[TranscribeResponse]:
        """A file that is given by its path is read a piece at a time."""
        requests = _messages.transcribe_requests(audio, options)
        yield from _stream(self._inference.Transcribe(requests, timeout=timeout, metadata=self._metadata))

    def transcribe_live(
        self,
        samples: Iterable[bytes],
        *,
        sample_rate: int = 16_000,
        pause_detection: bool = True,
        timeout: float | None = None,
        **options: Unpack[_messages.Transcription],
    ) -> Generator[TranscribeResponse]:
        """Takes 16-bit samples of one channel as they come. gRPC reads them on a thread of its own."""
        config = _messages.live_config(sample_rate, pause_detection, options)
        if hasattr(samples, "dtype") or isinstance(samples, bytes | bytearray):
            raise TypeError(
                "samples must give pieces of audio one after another; put a single piece in a list"
            )
        requests = itertools.chain([config], (TranscribeRequest(audio=bytes(data)) for data in samples))
        yield from _stream(self._inference.Transcribe(requests, timeout=timeout, metadata=self._metadata))

    def encode(
        self, media: Image | Audio, *, mm_processor_kwargs: str = "", timeout: float | None = None
    ) -> _messages.Embeddings:
        call = self._inference.Encode(
            _messages.encode_request(media, mm_processor_kwargs), timeout=timeout, metadata=self._metadata
        )
        return _messages.gather_embeddings(list(_stream(call)))

    def tokenize(
        self,
        prompt: str | Sequence[Message] | RawPrompt,
        *,
        chat: ChatOptions | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """The tokens of the prompt that a conversation makes, or of a text without any template."""
        return list(
            self._tokenizer.Tokenize(
                _messages.tokenize_request(prompt, chat), timeout=timeout, metadata=self._metadata
            ).token_ids
        )

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        return self._tokenizer.Detokenize(
            DetokenizeRequest(token_ids=token_ids), timeout=timeout, metadata=self._metadata
        ).text

    def get_model(self, *, timeout: float | None = None) -> GetModelResponse:
        return self._inference.GetModel(GetModelRequest(), timeout=timeout, metadata=self._metadata)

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
