"""Decides when the tokenizer reports itself ready, and sends the warm-up request."""

import asyncio
import io
import logging
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import PIL.Image
import soundfile

from triptych.core.errors import InvalidRequest, RequestError, StartupError, Unavailable
from triptych.core.prompt import WARM_UP_KEY_PREFIX
from triptych.telemetry.logs import repeating_progress
from triptych.telemetry.traces import tracer
from triptych.tokenizer.input_processor import InputProcessor
from triptych.tokenizer.pooling_requests import PoolingRequests
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.v1.content_pb2 import IMAGE_DETAIL_LOW, Audio, ContentPart, Image, Message
from triptych.v1.inference_pb2 import GenerateRequest, RawPrompt
from triptych.v1.pooling_pb2 import PoolingInput, PoolingParams, ScoreRequest
from triptych.v1.transcription_pb2 import TranscriptionConfig

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_RETRY_SECONDS = 0.1
_WARM_UP_SAMPLE_RATE = 16_000
_WARM_UP_SAMPLES = 1600
_WARM_UP_TEXT_TOKENS = 4
"""The tokens that are kept of a prompt without media. A template's system prompt can take a CPU seconds."""


class Readiness:
    """The tokenizer is ready while each stage has a usable replica, once a warm-up request has succeeded."""

    def __init__(
        self,
        model: ServedModel,
        input_processor: InputProcessor,
        pipeline: Pipeline,
        pooling: PoolingRequests,
    ) -> None:
        self._model = model
        self._input_processor = input_processor
        self._pipeline = pipeline
        self._pooling = pooling
        self._pools = [pool for pool in (pipeline.encoders, pipeline.decoders) if pool.is_configured]
        self._is_warm = False

    def is_ready(self) -> bool:
        return self._is_warm and self._has_replicas()

    async def watch(self) -> None:
        """Warms up, and probes the replicas forever. Raises StartupError if they are up but cannot answer."""
        for pool in self._pools:
            pool.register_metrics()
        probes = [pool.replicas.watch() for pool in self._pools]
        await asyncio.gather(self._warm_up(), *probes)
        # Without pools there is nothing to probe, but returning would stop the server.
        await asyncio.Future()

    def _has_replicas(self) -> bool:
        return all(pool.replicas.is_ready for pool in self._pools)

    async def _warm_up(self) -> None:
        """Waits for the other stages, and retries the warm-up request until it succeeds."""
        with repeating_progress():
            if self._pools:
                logger.info("waiting for the %s", " and the ".join(pool.stage for pool in self._pools))
            while not self._is_warm:
                await asyncio.sleep(_POLL_SECONDS)
                self._is_warm = self._has_replicas() and await self._try_warm_up()
        for pool in self._pools:
            pool.is_warm = True

    async def _try_warm_up(self) -> bool:
        """Sends the warm-up request. Returns False if a stage was unavailable."""
        logger.info("sending a warm-up request")
        with tracer.start_as_current_span("warm-up"):
            try:
                await self._send_request_that_fits()
            except Unavailable:
                await asyncio.sleep(_RETRY_SECONDS)
                return False
            except RequestError as error:
                raise StartupError(f"the warm-up request failed: {error}") from None
        return True

    async def _send_request_that_fits(self) -> None:
        has_encoder = self._pipeline.encoders.is_configured
        if self._model.pooling:
            await self._send_pooling_request(uses_decoder=bool(self._model.pooling.prompt_builder))
            return
        try:
            await self._send_request(with_media=has_encoder)
        except InvalidRequest:
            if not (has_encoder and self._model.chat):
                raise
            # The limits may leave no room for media, and still allow text.
            await self._send_request(with_media=False)

    async def _send_pooling_request(self, uses_decoder: bool) -> None:
        """Scores a text, which embedders and rerankers both can, if the stage for that is configured."""
        if (self._pipeline.decoders if uses_decoder else self._pipeline.encoders).is_configured:
            texts = [PoolingInput(text="Hello")]
            params = PoolingParams(cache_salt="warm-up", truncate_prompt_tokens=-1)
            await self._pooling.score(ScoreRequest(queries=texts, documents=texts, params=params))

    async def _send_request(self, with_media: bool) -> None:
        """Runs a small request through as many of the stages as are configured."""
        request = _make_cheap(await asyncio.to_thread(self._build_request, with_media))
        has_encoder = self._pipeline.encoders.is_configured
        if self._pipeline.decoders.is_configured and (has_encoder or not request.prompt.spans):
            request = replace(request, sampling=replace(request.sampling, max_tokens=2))
            async with aclosing(self._pipeline.generate(request)) as outputs:
                async for _ in outputs:
                    pass
        elif has_encoder and request.media:
            async with aclosing(self._pipeline.encode(request.media[0])) as chunks:
                async for _ in chunks:
                    pass

    def _build_request(self, with_media: bool) -> ProcessedRequest:
        """Returns a request for a moment of silence, or a greeting with an attachment of each modality."""
        if transcriber := self._model.transcriber:
            transcription = transcriber.parse_config(TranscriptionConfig())
            return transcriber.clip_request(transcription, np.zeros(_WARM_UP_SAMPLES, np.float32))
        request = GenerateRequest(cache_salt="warm-up")
        if self._model.require_chat().prompt_builder.template.exists:
            parts = [ContentPart(text="Hello")]
            if with_media and "image" in self._model.modalities:
                parts.append(_gray_image())
            if with_media and "audio" in self._model.modalities:
                parts.append(_silent_audio())
            request.messages.append(Message(role="user", content=parts))
        else:
            request.prompt.CopyFrom(RawPrompt(text="Hello"))
        return self._input_processor.build_request(request)


def _make_cheap(request: ProcessedRequest) -> ProcessedRequest:
    """Shortens a text prompt, or gives the items keys that ask the encoder for a short pass."""
    if not request.prompt.spans:
        token_ids = request.prompt.token_ids[-_WARM_UP_TEXT_TOKENS:]
        return replace(request, prompt=replace(request.prompt, token_ids=token_ids))
    # No real item has such a key, so neither stage's cache serves a later request these embeddings.
    media = tuple(replace(item, key=WARM_UP_KEY_PREFIX + item.key) for item in request.media)
    spans = tuple(replace(span, key=WARM_UP_KEY_PREFIX + span.key) for span in request.prompt.spans)
    return replace(request, prompt=replace(request.prompt, spans=spans), media=media)


def _gray_image() -> ContentPart:
    file = io.BytesIO()
    PIL.Image.new("RGB", (64, 64), "gray").save(file, "PNG")
    return ContentPart(image=Image(data=file.getvalue(), detail=IMAGE_DETAIL_LOW))


def _silent_audio() -> ContentPart:
    file = io.BytesIO()
    soundfile.write(file, np.zeros(_WARM_UP_SAMPLES), _WARM_UP_SAMPLE_RATE, format="WAV")
    return ContentPart(audio=Audio(data=file.getvalue()))
