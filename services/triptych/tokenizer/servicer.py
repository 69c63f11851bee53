"""The public gRPC services. Whatever takes more than a moment of CPU runs off the event loop."""

import functools
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from triptych.core.errors import invalid
from triptych.core.limits import MAX_TEXT_BYTES, MAX_TOKENIZE_LENGTH
from triptych.core.sampling import check_token_ids
from triptych.core.sizes import format_size
from triptych.tokenizer.input_processor import InputProcessor
from triptych.tokenizer.output_processor import GenerateTokens, OutputProcessor
from triptych.tokenizer.pooling_requests import PoolingRequests, embed_responses
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.speech.live import LiveSession
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.telemetry import track_request
from triptych.tokenizer.thread_pools import run_in_text_pool
from triptych.v1 import inference_pb2_grpc, tokenizer_pb2_grpc
from triptych.v1.inference_pb2 import (
    MODALITY_AUDIO,
    MODALITY_IMAGE,
    MODALITY_TEXT,
    MODALITY_VIDEO,
    TASK_EMBED,
    TASK_GENERATE,
    TASK_SCORE,
    TASK_TRANSCRIBE,
    EmbeddingsInfo,
    EncodeRequest,
    EncodeResponse,
    GenerateRequest,
    GenerateResponse,
    GetModelRequest,
    GetModelResponse,
    Task,
)
from triptych.v1.pooling_pb2 import EmbedRequest, EmbedResponse, ScoreRequest, ScoreResponse
from triptych.v1.tokenizer_pb2 import DetokenizeRequest, DetokenizeResponse, TokenizeRequest, TokenizeResponse
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse

_PUBLIC_MODALITIES = {"image": MODALITY_IMAGE, "audio": MODALITY_AUDIO, "video": MODALITY_VIDEO}


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    """Implements InferenceService, whose calls are documented in inference.proto."""

    def __init__(
        self,
        model: ServedModel,
        input_processor: InputProcessor,
        pipeline: Pipeline,
        pooling: PoolingRequests,
        grpc_port: int,
    ) -> None:
        self._grpc_port = grpc_port
        self._model = model
        self._input_processor = input_processor
        self._pipeline = pipeline
        self._pooling = pooling

    async def Generate(self, request: GenerateRequest, context: Any) -> AsyncIterator[GenerateResponse]:
        """Streams the answer to a conversation, or the continuation of a raw prompt."""
        self._model.check_name(request.model)
        operation = "text_completion" if request.HasField("prompt") else "chat"
        with track_request(operation, self._model.names[0]) as telemetry:
            telemetry.record_sampling_params(request.sampling)
            processed = await self._input_processor.process_generate(request)
            telemetry.record_prompt(len(processed.prompt.token_ids))
            generate: GenerateTokens = self._pipeline.generate
            if processed.audio_files:
                generate = functools.partial(self._model.require_transcriber().generate, self._pipeline)
            output_processor = OutputProcessor(processed, self._model.vocabulary, generate)
            async with aclosing(output_processor.stream()) as responses:
                async for response in responses:
                    telemetry.record_generation(response)
                    yield response

    async def Transcribe(
        self, request_iterator: AsyncIterator[TranscribeRequest], context: Any
    ) -> AsyncIterator[TranscribeResponse]:
        """Streams the transcript of an uploaded file or of live audio."""
        requests = aiter(request_iterator)
        first = await anext(requests, TranscribeRequest())
        if not first.HasField("config"):
            raise invalid("config", "the first message must have it")
        self._model.check_name(first.config.model)
        transcriber = self._model.require_transcriber()
        is_live = first.config.HasField("live")
        with track_request("transcription", self._model.names[0], records_latency=not is_live) as telemetry:
            if is_live:
                responses = LiveSession(transcriber, self._pipeline, first.config).run(requests)
            else:
                # Bad options are refused before the upload.
                transcription = transcriber.parse_config(first.config)
                reader = await self._input_processor.receive_audio(requests)
                yield TranscribeResponse(expected_seconds=reader.expected_seconds)
                responses = transcriber.transcribe(self._pipeline, transcription, reader.chunks())
            async with aclosing(responses):
                async for response in responses:
                    telemetry.record_transcription(response)
                    yield response

    async def Encode(self, request: EncodeRequest, context: Any) -> AsyncIterator[EncodeResponse]:
        """Streams the embeddings of one image or audio clip."""
        self._model.check_name(request.model)
        with track_request("encode", self._model.names[0]):
            item = await self._input_processor.process_encode(request)
            async with aclosing(self._pipeline.encode(item)) as responses:
                async for response in responses:
                    chunk = response.embeddings
                    info = None
                    # Only a tensor's first chunk has a shape.
                    if chunk.shape:
                        info = EmbeddingsInfo(
                            key=item.key, shape=chunk.shape, dtype=chunk.dtype, cache_hit=response.cache_hit
                        )
                    yield EncodeResponse(info=info, data=chunk.data)

    async def Embed(self, request: EmbedRequest, context: Any) -> AsyncIterator[EmbedResponse]:
        """Streams the embedding of each input."""
        self._model.check_name(request.model)
        with track_request("embeddings", self._model.names[0]) as telemetry:
            vectors, usage = await self._pooling.embed(request)
            telemetry.record_pooling(usage)
        for response in embed_responses(vectors, usage, telemetry.timings()):
            yield response

    async def Score(self, request: ScoreRequest, context: Any) -> ScoreResponse:
        """Returns the score of each document."""
        self._model.check_name(request.model)
        with track_request("score", self._model.names[0]) as telemetry:
            response = await self._pooling.score(request)
            telemetry.record_pooling(response.usage)
        response.timings.CopyFrom(telemetry.timings())
        return response

    async def GetModel(self, request: GetModelRequest, context: Any) -> GetModelResponse:
        """Describes the served model."""
        model = self._model
        model.check_name(request.model)
        modalities = [MODALITY_TEXT] if not model.transcriber else []
        modalities += [value for name, value in _PUBLIC_MODALITIES.items() if model.takes_part(name)]
        return GetModelResponse(
            name=model.names[0],
            aliases=model.names[1:],
            modalities=modalities,
            max_model_len=model.context_length,
            revision=model.revision,
            streams_audio=bool(model.transcriber and model.transcriber.is_streaming),
            tasks=_tasks(model),
            grpc_port=self._grpc_port,
        )


def _tasks(model: ServedModel) -> list[Task.ValueType]:
    if model.pooling:
        return [TASK_EMBED, TASK_SCORE] if model.pooling.spec.task == "embed" else [TASK_SCORE]
    return [TASK_TRANSCRIBE] if model.transcriber else [TASK_GENERATE]


class TokenizerServicer(tokenizer_pb2_grpc.TokenizerServiceServicer):
    """Implements TokenizerService, which needs neither an encoder nor a decoder."""

    def __init__(self, model: ServedModel, input_processor: InputProcessor) -> None:
        self._model = model
        self._input_processor = input_processor

    async def Tokenize(self, request: TokenizeRequest, context: Any) -> TokenizeResponse:
        """Returns the tokens of a text or of a rendered conversation."""
        self._model.check_name(request.model)
        token_ids = await self._input_processor.process_tokenize(request)
        return await run_in_text_pool(
            self._tokenize_response, token_ids, request.return_token_strs, span_name="prepare"
        )

    async def Detokenize(self, request: DetokenizeRequest, context: Any) -> DetokenizeResponse:
        """Returns the text of token ids, special tokens included."""
        self._model.check_name(request.model)
        text = await run_in_text_pool(self._detokenize, request.token_ids, span_name="prepare")
        return DetokenizeResponse(text=text)

    def _tokenize_response(self, token_ids: Sequence[int], return_token_strs: bool) -> TokenizeResponse:
        token_strs = map(self._model.vocabulary.token_name, token_ids) if return_token_strs else None
        return TokenizeResponse(token_ids=token_ids, token_strs=token_strs)

    def _detokenize(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > MAX_TOKENIZE_LENGTH:
            raise invalid("token_ids", f"there are more than the limit of {MAX_TOKENIZE_LENGTH}")
        check_token_ids("token_ids", token_ids, self._model.vocab_size)
        vocabulary = self._model.vocabulary
        counts = Counter(token_ids)
        num_bytes = sum(count * len(vocabulary.token_bytes(token_id)) for token_id, count in counts.items())
        if num_bytes > MAX_TEXT_BYTES:
            raise invalid(
                "token_ids", f"their text is larger than the limit of {format_size(MAX_TEXT_BYTES)}"
            )
        return vocabulary.decode(token_ids, skip_special_tokens=False)
