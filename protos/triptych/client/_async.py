"""The asyncio client of the gRPC API."""

import copy
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sequence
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
from triptych.v1.inference_pb2 import GenerateResponse, GetModelRequest, GetModelResponse, StructuredOutput
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.tokenizer_pb2 import DetokenizeRequest
from triptych.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse


class AsyncClient:
    """The asyncio form of `Client`, with the same arguments. Create it in the event loop that will use it."""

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
            self._channel = grpc.aio.secure_channel(address, credentials)
        else:
            self._channel = grpc.aio.insecure_channel(address)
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
    ) -> AsyncGenerator[GenerateResponse]:
        """Yields the deltas of the answer to a conversation, or of the continuation of a `RawPrompt`.

        A string is sent as one user message. Closing the generator cancels the request.
        """
        request = _messages.generate_request(
            prompt, sampling, chat=chat, structured_output=structured_output, cache_salt=cache_salt
        )
        return self._stream(self._inference.Generate, request, timeout)

    def transcribe(
        self,
        audio: Audio | _messages.File,
        *,
        timeout: float | None = None,
        **options: Unpack[_messages.Transcription],
    ) -> AsyncGenerator[TranscribeResponse]:
        """Yields the deltas of an audio file's transcript. A file given by its path is read in chunks."""
        requests = _messages.transcribe_requests(audio, options)
        return self._stream(self._inference.Transcribe, requests, timeout)

    def transcribe_live(
        self,
        samples: AsyncIterable[bytes],
        *,
        sample_rate: int = 16_000,
        pause_detection: bool = True,
        timeout: float | None = None,
        **options: Unpack[_messages.Transcription],
    ) -> AsyncGenerator[TranscribeResponse]:
        """Yields transcript deltas while `samples` yields chunks of mono 16-bit PCM at `sample_rate` Hz.

        With `pause_detection`, a pause in the speech ends an utterance.
        """
        config = _messages.live_config_request(
            options, sample_rate=sample_rate, pause_detection=pause_detection
        )

        # Inside the generator, gRPC would report this mistake as a cancelled call.
        if not isinstance(samples, AsyncIterable):
            raise TypeError(f"samples must be an async iterable of pieces of audio, not {type(samples)}")

        async def requests() -> AsyncGenerator[TranscribeRequest]:
            yield config
            async for chunk in samples:
                yield TranscribeRequest(audio=bytes(chunk))

        return self._stream(self._inference.Transcribe, requests(), timeout)

    async def encode(
        self,
        media: Image | Audio,
        *,
        mm_processor_kwargs: str | JsonObject = "",
        timeout: float | None = None,
    ) -> _messages.Embeddings:
        """Returns the embeddings of an image or of audio."""
        request = _messages.encode_request(media, mm_processor_kwargs)
        chunks = [chunk async for chunk in self._stream(self._inference.Encode, request, timeout)]
        return _messages.join_embeddings(chunks)

    async def embed(
        self,
        inputs: _pooling.Input | Iterable[_pooling.Input],
        *,
        dimensions: int | None = None,
        timeout: float | None = None,
        **options: Unpack[_pooling.Pooling],
    ) -> list[list[float]]:
        """Returns an embedding model's vector for each text, image or message."""
        request = _pooling.embed_request(inputs, dimensions, options)
        responses = [each async for each in self._stream(self._inference.Embed, request, timeout)]
        return _pooling.join_vectors(responses)

    async def score(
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
        response = await self._inference.Score(request, timeout=timeout, metadata=self._metadata)
        return list(response.scores)

    async def rerank(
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
        scores = await self.score(query, documents, instruction=instruction, timeout=timeout, **options)
        return _pooling.rank(scores, top_n)

    async def tokenize(
        self,
        prompt: _messages.Prompt,
        *,
        chat: ChatOptions | JsonObject | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Returns the token ids of a conversation's prompt, or of a string with no chat template applied."""
        request = _messages.tokenize_request(prompt, chat)
        response = await self._tokenizer.Tokenize(request, timeout=timeout, metadata=self._metadata)
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of token ids, special tokens included."""
        request = DetokenizeRequest(token_ids=token_ids)
        response = await self._tokenizer.Detokenize(request, timeout=timeout, metadata=self._metadata)
        return response.text

    async def get_model(self, *, timeout: float | None = None) -> GetModelResponse:
        """Returns the model's names, modalities, context length and revision."""
        return await self._inference.GetModel(GetModelRequest(), timeout=timeout, metadata=self._metadata)

    async def close(self) -> None:
        """Closes the channel, which cancels the calls that are still open."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _stream(
        self, method: Callable[..., Any], request: Any, timeout: float | None
    ) -> AsyncGenerator[Any]:
        """Calls a streaming method and yields its responses. Closing the generator cancels the call."""
        call = method(request, timeout=timeout, metadata=self._metadata)
        try:
            async for response in call:
                yield response
        finally:
            call.cancel()
