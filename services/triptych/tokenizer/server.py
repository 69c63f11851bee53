"""The public gRPC services. Whatever takes more than a moment of CPU runs off the event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, TypeVar

from triptych.core.errors import invalid
from triptych.core.limits import MAX_REQUEST_BYTES
from triptych.core.sampling import check_token_ids
from triptych.core.sizes import MIB, format_size
from triptych.telemetry.traces import tracer
from triptych.tokenizer.answers import answer, transcribe
from triptych.tokenizer.job import Media
from triptych.tokenizer.pipeline import Pipeline
from triptych.tokenizer.served_model import ServedModel
from triptych.v1 import inference_pb2 as inference
from triptych.v1 import inference_pb2_grpc, tokenizer_pb2_grpc
from triptych.v1.tokenizer_pb2 import DetokenizeRequest, DetokenizeResponse, TokenizeRequest, TokenizeResponse

Result = TypeVar("Result")
MAX_TOKENIZE_LENGTH = 1 * MIB
"""Characters to tokenize, or tokens to detokenize."""


async def _prepare(work: Callable[..., Result], *arguments: Any) -> Result:
    with tracer.start_as_current_span("prepare", record_exception=False, set_status_on_exception=False):
        return await asyncio.to_thread(work, *arguments)


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, model: ServedModel, pipeline: Pipeline) -> None:
        self._model, self._pipeline = model, pipeline

    async def Generate(
        self, request: inference.GenerateRequest, context: Any
    ) -> AsyncIterator[inference.GenerateResponse]:
        self._model.require_name(request.model)
        job = await _prepare(self._model.require_chat().job, request)
        async with aclosing(answer(self._pipeline, self._model.vocabulary, job)) as responses:
            async for response in responses:
                yield response

    async def Transcribe(
        self, request_iterator: AsyncIterator[inference.TranscribeRequest], context: Any
    ) -> AsyncIterator[inference.TranscribeResponse]:
        requests = aiter(request_iterator)
        first = await anext(requests, inference.TranscribeRequest())
        if not first.HasField("config"):
            raise invalid("config", "the first message must have it")
        self._model.require_name(first.config.model)
        speech = self._model.require_speech()
        task = speech.task(first.config.language or None, first.config.temperature)
        recording = await _prepare(speech.read, await _receive_file(requests))
        async with aclosing(
            transcribe(self._pipeline, self._model.vocabulary, speech, task, recording)
        ) as responses:
            async for response in responses:
                yield response

    async def Encode(
        self, request: inference.EncodeRequest, context: Any
    ) -> AsyncIterator[inference.EncodeResponse]:
        self._model.require_name(request.model)
        media = await _prepare(self._media, request)
        async with aclosing(self._pipeline.encode(media)) as responses:
            async for response in responses:
                chunk, info = response.embeddings, None
                if chunk.shape:
                    info = inference.EmbeddingsInfo(
                        key=media.key, shape=chunk.shape, dtype=chunk.dtype, cache_hit=response.cache_hit
                    )
                yield inference.EncodeResponse(info=info, data=chunk.data)

    async def GetModel(self, request: inference.GetModelRequest, context: Any) -> inference.GetModelResponse:
        model = self._model
        model.require_name(request.model)
        parts = {
            inference.MODALITY_TEXT: model.chat,
            inference.MODALITY_IMAGE: model.chat and model.chat.pictures,
            inference.MODALITY_AUDIO: model.speech,
        }
        return inference.GetModelResponse(
            name=model.names[0],
            aliases=model.names[1:],
            modalities=[modality for modality, part in parts.items() if part],
            max_model_len=model.context_length,
            revision=model.revision,
        )

    def _media(self, request: inference.EncodeRequest) -> Media:
        if request.HasField("image"):
            return self._model.require_pictures().prepare(request.image, "image")[0]
        if request.HasField("audio"):
            return self._model.require_speech().read_one_window(request.audio.data)
        raise invalid("media", "give an image or audio")


async def _receive_file(requests: AsyncIterator[inference.TranscribeRequest]) -> bytes:
    data = bytearray()
    async for request in requests:
        if not request.HasField("audio"):
            raise invalid("audio", "every message after the first must have it")
        data += request.audio
        if len(data) > MAX_REQUEST_BYTES:
            raise invalid("audio", f"the file is larger than the limit of {format_size(MAX_REQUEST_BYTES)}")
    return bytes(data)


class TokenizerServicer(tokenizer_pb2_grpc.TokenizerServiceServicer):
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    async def Tokenize(self, request: TokenizeRequest, context: Any) -> TokenizeResponse:
        self._model.require_name(request.model)
        return TokenizeResponse(token_ids=await _prepare(self._tokenize, request))

    async def Detokenize(self, request: DetokenizeRequest, context: Any) -> DetokenizeResponse:
        self._model.require_name(request.model)
        return DetokenizeResponse(text=await _prepare(self._detokenize, request))

    def _tokenize(self, request: TokenizeRequest) -> list[int]:
        if request.HasField("prompt") == bool(request.messages):
            raise invalid("prompt", "give either a prompt or messages")
        if request.messages:
            return self._model.require_chat().tokenize(request.messages)[0]
        if len(request.prompt) > MAX_TOKENIZE_LENGTH:
            raise invalid("prompt", f"it is longer than the limit of {MAX_TOKENIZE_LENGTH} characters")
        return self._model.vocabulary.encode_raw(request.prompt)

    def _detokenize(self, request: DetokenizeRequest) -> str:
        if len(request.token_ids) > MAX_TOKENIZE_LENGTH:
            raise invalid("token_ids", f"there are more than the limit of {MAX_TOKENIZE_LENGTH}")
        check_token_ids("token_ids", tuple(request.token_ids), self._model.vocab_size)
        return self._model.vocabulary.decode(request.token_ids, controls=True)
