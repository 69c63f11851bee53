"""Live transcription sessions, which divide incoming audio into utterances and transcribe each in turn."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, suppress

import numpy as np

from triptych.core.errors import invalid
from triptych.core.streams import merge
from triptych.tokenizer.media.samples import NO_SAMPLES, PcmDecoder, Samples
from triptych.tokenizer.speech.transcriber import Transcriber, TranscriptionRequest
from triptych.tokenizer.speech.utterances import (
    SplitterOutput,
    UtteranceEnd,
    UtteranceSplitter,
    UtteranceStart,
)
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.v1.transcription_pb2 import (
    UTTERANCE_ACTION_CLEAR,
    UTTERANCE_ACTION_COMMIT,
    TranscribeRequest,
    TranscribeResponse,
    TranscriptionConfig,
)

_STALL_SECONDS = 10
"""After this long without audio, a session frees what it holds in the encoder and the decoder."""
_CHUNK_BYTES = 4096
_MAX_QUEUED_CHUNKS = 1024
"""When this many chunks await transcription, the caller's writes wait."""


class _UtteranceCleared(Exception):
    """Aborts the transcription of an utterance that the caller has cleared."""


class LiveSession:
    """One live Transcribe call. One task splits the incoming audio while another transcribes it."""

    def __init__(self, transcriber: Transcriber, pipeline: Pipeline, config: TranscriptionConfig) -> None:
        self._transcriber = transcriber
        self._pipeline = pipeline
        self._splitter = UtteranceSplitter(transcriber.sample_rate)
        # For each utterance: its start with the options then in force, its samples, its end. Finally, None.
        self._queue: asyncio.Queue[
            tuple[UtteranceStart, TranscriptionRequest] | Samples | UtteranceEnd | None
        ] = asyncio.Queue(_MAX_QUEUED_CHUNKS)
        self._configure(config)

    def run(self, requests: AsyncIterator[TranscribeRequest]) -> AsyncGenerator[TranscribeResponse]:
        """Yields utterance events and transcript deltas, until all the caller's audio is transcribed."""
        return merge([self._receive(requests), self._transcribe_utterances()])

    def _configure(self, config: TranscriptionConfig) -> None:
        """Applies the session's options, or new ones. An open utterance keeps its language and prompt."""
        live = config.live
        self._transcription = self._transcriber.parse_config(config)
        self._pcm_decoder = PcmDecoder(live, self._transcriber.sample_rate)
        self._splitter.set_pause_detection(live.pause_detection if live.HasField("pause_detection") else None)

    async def _receive(
        self, requests: AsyncIterator[TranscribeRequest]
    ) -> AsyncGenerator[TranscribeResponse]:
        """Yields the utterance events at once, and queues the utterances for transcription."""
        async for output in self._split(requests):
            if isinstance(output, TranscribeResponse):
                yield output
            elif isinstance(output, UtteranceStart):
                await self._queue.put((output, self._transcription))
            else:
                await self._queue.put(output)
        await self._queue.put(None)

    async def _split(self, requests: AsyncIterator[TranscribeRequest]) -> AsyncIterator[SplitterOutput]:
        """Passes the caller's messages through the splitter, and commits an utterance that is left open."""
        async for request in requests:
            if not request.HasField("audio"):
                for output in self._handle_command(request):
                    yield output
                continue
            data = request.audio
            for start in range(0, len(data), _CHUNK_BYTES):
                samples = self._pcm_decoder.push(data[start : start + _CHUNK_BYTES])
                for output in self._splitter.push(samples):
                    yield output
                # A long message must not keep other calls waiting.
                await asyncio.sleep(0)
        for output in self._splitter.push(self._pcm_decoder.flush()):
            yield output
        if self._splitter.in_utterance:
            for output in self._splitter.commit():
                yield output

    def _handle_command(self, request: TranscribeRequest) -> Iterator[SplitterOutput]:
        """Applies a new config, a commit or a clear, after all the audio that came before it."""
        yield from self._splitter.push(self._pcm_decoder.flush())
        if request.HasField("config"):
            self._configure(request.config)
        elif request.action == UTTERANCE_ACTION_COMMIT:
            yield from self._splitter.commit()
        elif request.action == UTTERANCE_ACTION_CLEAR:
            yield from self._splitter.clear()
        else:
            raise invalid("request", "it needs a config, audio or a known action")

    async def _transcribe_utterances(self) -> AsyncGenerator[TranscribeResponse]:
        """Yields the transcript deltas of the queued utterances, one utterance after another."""
        while (entry := await self._queue.get()) is not None:
            assert isinstance(entry, tuple)
            utterance, transcription = entry
            deltas = self._transcriber.transcribe(
                self._pipeline, transcription, self._utterance_chunks(), utterance.start_seconds
            )
            with suppress(_UtteranceCleared):
                async with aclosing(deltas):
                    async for delta in deltas:
                        delta.utterance = utterance.index
                        yield delta

    async def _utterance_chunks(self) -> AsyncIterator[Samples]:
        """Yields the queued samples up to the utterance's end, and an empty chunk whenever they stall."""
        while True:
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    entry = await self._queue.get()
            except TimeoutError:
                entry = NO_SAMPLES
            if entry is UtteranceEnd.CLEAR:
                raise _UtteranceCleared
            if entry is UtteranceEnd.COMMIT:
                return
            assert isinstance(entry, np.ndarray)
            yield entry
