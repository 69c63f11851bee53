"""The public gRPC services. Whatever takes more than a moment of CPU runs off the event loop."""

import functools
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from triptych.core.errors import invalid
from triptych.core.limits import MAX_TOKENIZE_LENGTH
from triptych.core.sampling import check_token_ids
from triptych.tokenizer.answers.answer import Generate, answer
from triptych.tokenizer.chat.questions import raw_tokens
from triptych.tokenizer.intake import Intake
from triptych.tokenizer.observation import observing
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.speech.files import blocks_of
from triptych.tokenizer.speech.live import LiveCall
from triptych.tokenizer.speech.transcriber import transcribe
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.threads import run_in_text_pool
from triptych.v1 import inference_pb2 as inference
from triptych.v1 import inference_pb2_grpc, tokenizer_pb2_grpc
from triptych.v1.tokenizer_pb2 import DetokenizeRequest, DetokenizeResponse, TokenizeRequest, TokenizeResponse
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, model: ServedModel, intake: Intake, pipeline: Pipeline) -> None:
        self._model, self._intake, self._pipeline = model, intake, pipeline

    async def Generate(
        self, request: inference.GenerateRequest, context: Any
    ) -> AsyncIterator[inference.GenerateResponse]:
        self._model.require_name(request.model)
        generate: Generate = self._pipeline.generate
        is_raw = request.HasField("prompt")
        with observing("text_completion" if is_raw else "chat", self._model.names[0]) as observation:
            observation.asked(request.sampling)
            if self._model.speech and not is_raw:
                dictation = await self._intake.dictation(request)
                question, generate = dictation.question, functools.partial(dictation.generate, self._pipeline)
            else:
                question = await self._intake.question(request)
            async with aclosing(answer(generate, self._model.vocabulary, question)) as responses:
                async for response in responses:
                    observation.generated(response)
                    yield response

    async def Transcribe(
        self, request_iterator: AsyncIterator[TranscribeRequest], context: Any
    ) -> AsyncIterator[TranscribeResponse]:
        requests = aiter(request_iterator)
        first = await anext(requests, TranscribeRequest())
        if not first.HasField("config"):
            raise invalid("config", "the first message must have it")
        self._model.require_name(first.config.model)
        speech = self._model.require_speech()
        is_live = first.config.HasField("live")
        with observing("transcription", self._model.names[0], is_timed=not is_live) as observation:
            if is_live:
                responses = LiveCall(speech, self._pipeline, first.config).run(requests)
            else:
                # Bad options are refused before the upload.
                task = speech.task(first.config)
                recording = await self._intake.recording(requests)
                yield TranscribeResponse(expected_seconds=recording.expected_seconds)
                responses = transcribe(speech, self._pipeline, task, blocks_of(recording))
            async with aclosing(responses):
                async for response in responses:
                    observation.transcribed(response)
                    yield response

    async def Encode(
        self, request: inference.EncodeRequest, context: Any
    ) -> AsyncIterator[inference.EncodeResponse]:
        self._model.require_name(request.model)
        media = await self._intake.media(request)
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
            streams_audio=bool(model.speech and model.speech.is_streaming),
        )


class TokenizerServicer(tokenizer_pb2_grpc.TokenizerServiceServicer):
    def __init__(self, model: ServedModel, intake: Intake) -> None:
        self._model, self._intake = model, intake

    async def Tokenize(self, request: TokenizeRequest, context: Any) -> TokenizeResponse:
        self._model.require_name(request.model)
        if request.HasField("prompt") == bool(request.messages):
            raise invalid("prompt", "give either a prompt or messages")
        if request.messages:
            token_ids = await self._intake.token_ids(request.messages, request.chat)
        else:
            token_ids = await run_in_text_pool("prepare", self._tokenize, request)
        names = map(self._model.vocabulary.token_name, token_ids) if request.return_token_strs else None
        return await run_in_text_pool(
            "spell", lambda: TokenizeResponse(token_ids=token_ids, token_strs=names)
        )

    async def Detokenize(self, request: DetokenizeRequest, context: Any) -> DetokenizeResponse:
        self._model.require_name(request.model)
        return DetokenizeResponse(text=await run_in_text_pool("prepare", self._detokenize, request))

    def _tokenize(self, request: TokenizeRequest) -> list[int]:
        if request.chat.ListFields():
            raise invalid(request.chat.ListFields()[0][0].name, "it goes with messages, not with a prompt")
        if max(len(request.prompt.text), len(request.prompt.token_ids)) > MAX_TOKENIZE_LENGTH:
            raise invalid("prompt", f"it is longer than the limit of {MAX_TOKENIZE_LENGTH} characters")
        return raw_tokens(request.prompt, self._model.vocabulary, self._model.vocab_size)

    def _detokenize(self, request: DetokenizeRequest) -> str:
        if len(request.token_ids) > MAX_TOKENIZE_LENGTH:
            raise invalid("token_ids", f"there are more than the limit of {MAX_TOKENIZE_LENGTH}")
        check_token_ids("token_ids", request.token_ids, self._model.vocab_size)
        return self._model.vocabulary.decode(request.token_ids, controls=True)
