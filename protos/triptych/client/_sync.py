"""The blocking client of the gRPC API."""

import copy
import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self, Unpack

import grpc

from triptych.client import _messages, _pooling
from triptych.client._connection import (
    DEFAULT_ADDRESS,
    CaFile,
    api_key_metadata,
    channel_credentials,
    with_context,
)
from triptych.client._dicts import JsonObject
from triptych.v1.content_pb2 import Audio, ChatOptions, Image
from triptych.v1.inference_pb2 import (
    GenerateResponse,
    GetModelRequest,
    GetModelResponse,
    StructuredOutput,
)
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.tokenizer_pb2 import DetokenizeRequest
from triptych.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse


class Client:
    """A blocking client of one model's gRPC port. Each `timeout` is in seconds, and covers the whole call.

    `tls` turns TLS on with the default certificate authorities. `ca_file` turns it on with those of a file.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool = False,
        ca_file: CaFile = None,
    ) -> None:
        credentials = channel_credentials(tls=tls, ca_file=ca_file)
        if credentials:
            self._channel = grpc.secure_channel(address, credentials)
        else:
            self._channel = grpc.insecure_channel(address)
        self._metadata = api_key_metadata(api_key)
        self._inference = InferenceServiceStub(self._channel)
        self._tokenizer = TokenizerServiceStub(self._channel)

    def with_options(self, *, request_id: str = "", trace_context: Mapping[str, str] | None = None) -> Self:
        """Returns a client on the same channel whose calls have this id, and continue this trace.

        `trace_context` has W3C's `traceparent` and any `tracestate`, as OpenTelemetry's `inject` writes them.
        """
        client = copy.copy(self)
        client._metadata = with_context(self._metadata, request_id, trace_context or {})
        return client

    def generate(
        self,
        prompt: _messages.Prompt,
        *,
        chat: ChatOptions | JsonObject | None = None,
        structured_output: StructuredOutput | JsonObject | None = None,
        cache_salt: str = "",
        timeout: float | None = None,
        **sampling: Unpack[_messages.Sampling],
    ) -> Generator[GenerateResponse]:
        """Yields the deltas of the answer to a conversation, or of the continuation of a `RawPrompt`.

        A string is sent as one user message. Closing the generator cancels the request.
        """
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
        """Yields the deltas of an audio file's transcript. A file given by its path is read in chunks."""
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
        """Yields transcript deltas while `samples` yields chunks of mono 16-bit PCM at `sample_rate` Hz.

        With `pause_detection`, a pause in the speech ends an utterance. gRPC iterates `samples` on its
        own thread.
        """
        config = _messages.live_config_request(
            options, sample_rate=sample_rate, pause_detection=pause_detection
        )
        if hasattr(samples, "dtype") or isinstance(samples, bytes | bytearray):
            raise TypeError(
                "samples must give pieces of audio one after another; put a single piece in a list"
            )
        audio_requests = (TranscribeRequest(audio=bytes(chunk)) for chunk in samples)
        requests = itertools.chain([config], audio_requests)
        yield from _stream(self._inference.Transcribe(requests, timeout=timeout, metadata=self._metadata))

    def encode(
        self,
        media: Image | Audio,
        *,
        mm_processor_kwargs: str | JsonObject = "",
        timeout: float | None = None,
    ) -> _messages.Embeddings:
        """Returns the embeddings of an image or of audio."""
        request = _messages.encode_request(media, mm_processor_kwargs)
        call = self._inference.Encode(request, timeout=timeout, metadata=self._metadata)
        return _messages.join_embeddings(list(_stream(call)))

    def embed(
        self,
        inputs: _pooling.Input | Iterable[_pooling.Input],
        *,
        dimensions: int | None = None,
        timeout: float | None = None,
        **options: Unpack[_pooling.Pooling],
    ) -> list[list[float]]:
        """Returns an embedding model's vector for each text, image or message."""
        request = _pooling.embed_request(inputs, dimensions, options)
        call = self._inference.Embed(request, timeout=timeout, metadata=self._metadata)
        return _pooling.join_vectors(_stream(call))

    def score(
        self,
        queries: _pooling.Input | Iterable[_pooling.Input],
        documents: _pooling.Input | Iterable[_pooling.Input],
        *,
        instruction: str = "",
        timeout: float | None = None,
        **options: Unpack[_pooling.Pooling],
    ) -> list[float]:
        """Returns each document's relevance to the only query, or to its own."""
        request = _pooling.score_request(queries, documents, instruction, options)
        response = self._inference.Score(request, timeout=timeout, metadata=self._metadata)
        return list(response.scores)

    def rerank(
        self,
        query: _pooling.Input,
        documents: Iterable[_pooling.Input],
        *,
        top_n: int | None = None,
        instruction: str = "",
        timeout: float | None = None,
        **options: Unpack[_pooling.Pooling],
    ) -> list[_pooling.RankedDocument]:
        """Returns the documents' positions and scores, from the most relevant to the query on."""
        scores = self.score(query, documents, instruction=instruction, timeout=timeout, **options)
        return _pooling.rank(scores, top_n)

    def tokenize(
        self,
        prompt: _messages.Prompt,
        *,
        chat: ChatOptions | JsonObject | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Returns the token ids of a conversation's prompt, or of a string with no chat template applied."""
        request = _messages.tokenize_request(prompt, chat)
        response = self._tokenizer.Tokenize(request, timeout=timeout, metadata=self._metadata)
        return list(response.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of token ids, special tokens included."""
        request = DetokenizeRequest(token_ids=token_ids)
        response = self._tokenizer.Detokenize(request, timeout=timeout, metadata=self._metadata)
        return response.text

    def get_model(self, *, timeout: float | None = None) -> GetModelResponse:
        """Returns the model's names, modalities, context length and revision."""
        return self._inference.GetModel(GetModelRequest(), timeout=timeout, metadata=self._metadata)

    def close(self) -> None:
        """Closes the channel, which cancels the calls that are still open."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stream(call: Any) -> Generator[Any]:
    """Yields a streaming call's responses, and cancels the call when the generator is closed."""
    try:
        yield from call
    finally:
        call.cancel()
