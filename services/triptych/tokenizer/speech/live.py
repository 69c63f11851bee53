"""A live call: one side takes in audio and tells of utterances, while the other transcribes them in turn."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, suppress

from triptych.core.errors import invalid
from triptych.core.streams import merge
from triptych.tokenizer.media.samples import NO_SAMPLES, LiveDecoder, Samples
from triptych.tokenizer.speech.transcriber import Task, Transcriber, transcribe
from triptych.tokenizer.speech.utterances import Begin, End, News, Utterances
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.v1 import transcription_pb2 as wire
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse, TranscriptionConfig

STALL_SECONDS = 10
"""After so long without audio, a stream lets go of what it holds in the encoder and the decoder."""
_PIECE_BYTES, _BACKLOG_PIECES = 4096, 1024
"""Past that backlog, the caller's writes wait."""


class _Cleared(Exception):
    pass


class LiveCall:
    def __init__(self, transcriber: Transcriber, pipeline: Pipeline, config: TranscriptionConfig) -> None:
        self._transcriber, self._pipeline = transcriber, pipeline
        self._utterances = Utterances(transcriber.sample_rate)
        self._backlog: asyncio.Queue[tuple[Begin, Task] | Samples | End | None] = asyncio.Queue(
            _BACKLOG_PIECES
        )
        self._configure(config)

    def run(self, requests: AsyncIterator[TranscribeRequest]) -> AsyncGenerator[TranscribeResponse]:
        return merge([self._listen(requests), self._write()])

    def _configure(self, config: TranscriptionConfig) -> None:
        live = config.live
        self._task = self._transcriber.task(config)
        self._decoder = LiveDecoder(live, self._transcriber.sample_rate)
        self._utterances.detect_pauses(live.pause_detection if live.HasField("pause_detection") else None)

    async def _listen(self, requests: AsyncIterator[TranscribeRequest]) -> AsyncGenerator[TranscribeResponse]:
        async for news in self._news(requests):
            if isinstance(news, TranscribeResponse):
                yield news
            else:
                await self._backlog.put((news, self._task) if isinstance(news, Begin) else news)
        await self._backlog.put(None)

    async def _news(self, requests: AsyncIterator[TranscribeRequest]) -> AsyncIterator[News]:
        async for request in requests:
            for news in self._obey(request) if not request.HasField("audio") else ():
                yield news
            data = request.audio
            for start in range(0, len(data), _PIECE_BYTES):
                for news in self._utterances.hear(self._decoder.push(data[start : start + _PIECE_BYTES])):
                    yield news
                # A long message must not keep other calls waiting.
                await asyncio.sleep(0)
        for news in self._finish():
            yield news

    def _obey(self, request: TranscribeRequest) -> Iterator[News]:
        yield from self._utterances.hear(self._decoder.flush())
        if request.HasField("config"):
            self._configure(request.config)
        elif request.action == wire.UTTERANCE_ACTION_COMMIT:
            yield from self._utterances.commit()
        elif request.action == wire.UTTERANCE_ACTION_CLEAR:
            yield from self._utterances.clear()
        else:
            raise invalid("request", "it needs a config, audio or a known action")

    def _finish(self) -> Iterator[News]:
        yield from self._utterances.hear(self._decoder.flush())
        if self._utterances.is_open:
            yield from self._utterances.commit()

    async def _write(self) -> AsyncGenerator[TranscribeResponse]:
        while isinstance(opening := await self._backlog.get(), tuple):
            begin, task = opening
            pieces = transcribe(self._transcriber, self._pipeline, task, self._blocks(), begin.seconds)
            with suppress(_Cleared):
                async with aclosing(pieces):
                    async for piece in pieces:
                        piece.utterance = begin.utterance
                        yield piece

    async def _blocks(self) -> AsyncIterator[Samples]:
        while True:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    item = await self._backlog.get()
            except TimeoutError:
                item = NO_SAMPLES
            if item is End.CLEAR:
                raise _Cleared
            if item is End.COMMIT:
                return
            assert item is not None and not isinstance(item, tuple)
            yield item
