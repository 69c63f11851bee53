"""The tokenizer is ready while its peers are well, once a real request has passed through them."""

import asyncio
import io
import logging
from contextlib import aclosing
from dataclasses import replace

import numpy as np
from PIL import Image as Pillow

from triptych.core.errors import InvalidRequest, RequestError, StartupError, Unavailable
from triptych.telemetry.traces import tracer
from triptych.tokenizer.job import ProcessedRequest
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.v1.content_pb2 import IMAGE_DETAIL_LOW, ContentPart, Image, Message
from triptych.v1.inference_pb2 import GenerateRequest, RawPrompt
from triptych.v1.transcription_pb2 import TranscriptionConfig

logger = logging.getLogger(__name__)

_STARTING_SECONDS = 0.1


class Readiness:
    def __init__(self, model: ServedModel, pipeline: Pipeline) -> None:
        self._model, self._pipeline = model, pipeline
        self._peers = [peers for peers in (pipeline.encoders, pipeline.decoders) if peers.are_set]
        self._warm = False

    def __call__(self) -> bool:
        return self._warm and all(peers.replicas.is_ready for peers in self._peers)

    async def watch(self) -> None:
        """Never returns. Raises if the stages are up but cannot answer."""
        if self._peers:
            logger.info("waiting for the %s", " and the ".join(peers.stage for peers in self._peers))
        for peers in self._peers:
            peers.publish_metrics()
        await asyncio.gather(self._get_warm(), *(peers.replicas.watch() for peers in self._peers))
        await asyncio.Future()

    async def _get_warm(self) -> None:
        while not self._warm:
            await asyncio.sleep(_STARTING_SECONDS)
            self._warm = all(peers.replicas.is_ready for peers in self._peers) and await self._warm_up()
        for peers in self._peers:
            peers.are_warm = True

    async def _warm_up(self) -> bool:
        logger.info("sending a warm-up request")
        with tracer.start_as_current_span("warm-up"):
            try:
                await self._send_request()
            except Unavailable:
                return False
            except RequestError as error:
                raise StartupError(f"the warm-up request failed: {error}") from None
        return True

    async def _send_request(self) -> None:
        has_encoder = self._pipeline.encoders.are_set
        try:
            await self._run(await asyncio.to_thread(self._job, has_encoder))
        except InvalidRequest:
            if not (has_encoder and self._model.chat):
                raise
            # The limits may leave no room for a picture, and still allow text.
            await self._run(await asyncio.to_thread(self._job, False))

    async def _run(self, job: ProcessedRequest) -> None:
        pipeline = self._pipeline
        if pipeline.decoders.are_set and (pipeline.encoders.are_set or not job.prompt.spans):
            async with aclosing(
                pipeline.generate(replace(job, sampling=replace(job.sampling, max_tokens=2)))
            ) as updates:
                _ = [update async for update in updates]
        elif pipeline.encoders.are_set and job.media:
            async with aclosing(pipeline.encode(job.media[0])) as chunks:
                _ = [chunk async for chunk in chunks]

    def _job(self, with_picture: bool) -> ProcessedRequest:
        if speech := self._model.speech:
            return speech.job(speech.task(TranscriptionConfig()), np.zeros(1600, np.float32))
        chat, parts = self._model.require_chat(), [ContentPart(text="Hello")]
        if chat.pictures and with_picture:
            Pillow.new("RGB", (64, 64), "grey").save(file := io.BytesIO(), "PNG")
            parts.append(ContentPart(image=Image(data=file.getvalue(), detail=IMAGE_DETAIL_LOW)))
        request = GenerateRequest(messages=[Message(role="user", content=parts)], cache_salt="warm-up")
        if not chat.template.exists:
            request = GenerateRequest(prompt=RawPrompt(text="Hello"), cache_salt="warm-up")
        return self._model.require_questions().read(request).job
