"""A conversation with a speech model, which answers with the transcript of the last turn's recordings."""

import io
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import IO

from triptych.core.errors import invalid
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.internal.v1.decoder_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, GenerateResponse
from triptych.tokenizer.answers.question import Question, Reading
from triptych.tokenizer.job import ProcessedRequest
from triptych.tokenizer.media.audio import AudioFile
from triptych.tokenizer.media.sources import Source, file_bytes
from triptych.tokenizer.speech.files import blocks_of
from triptych.tokenizer.speech.transcriber import Task, Transcriber, transcribe
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.threads import run_in_media_pool
from triptych.v1.inference_pb2 import GenerateRequest
from triptych.v1.transcription_pb2 import TranscriptionConfig

Opener = Callable[[IO[bytes], str], AudioFile]
_HONOURED = ("max_tokens", "temperature", "seed", "stop", "include_stop_str_in_output", "n")
_NEUTRAL = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "skip_special_tokens": (True,),
}


def last_recordings(request: GenerateRequest, sources: Mapping[str, Source]) -> dict[str, Source]:
    """Also refuses what a speech model cannot honour."""
    for field, value in (*request.sampling.ListFields(), *request.chat.ListFields()):
        if field.name not in _HONOURED and value not in _NEUTRAL.get(field.name, ()):
            raise invalid(field.name, "a speech model does not take it")
    if request.structured_output.ListFields():
        raise invalid("structured_output", "a speech model does not take it")
    last = f"messages[{len(request.messages) - 1}]"
    if recordings := {param: source for param, source in sources.items() if param.startswith(last)}:
        return recordings
    raise invalid(f"{last}.content", "this model transcribes speech, so the last turn needs a recording")


@dataclass(frozen=True)
class Dictation:
    speech: Transcriber
    task: Task
    question: Question
    files: dict[str, bytes]
    open: Opener
    max_tokens: int | None

    @classmethod
    def read(
        cls, speech: Transcriber, request: GenerateRequest, sources: Mapping[str, Source], open: Opener
    ) -> "Dictation":
        asked = request.sampling
        if asked.HasField("max_tokens") and asked.max_tokens < 1:
            raise invalid("max_tokens", f"must be at least 1, not {asked.max_tokens}")
        task = speech.task(TranscriptionConfig(temperature=asked.temperature))
        job = ProcessedRequest(Prompt(speech.prompt_ids(task)), SamplingParams(1, seed=asked.seed))
        files = {param: file_bytes(source, param) for param, source in sources.items()}
        for param, data in files.items():
            # So that a bad one is refused before the stream starts.
            open(io.BytesIO(data), param)
        question = Question(job, replace(Reading.of(asked), strips_start=True))
        return cls(speech, task, question, files, open, asked.max_tokens or None)

    async def generate(self, pipeline: Pipeline, job: ProcessedRequest) -> AsyncGenerator[GenerateResponse]:
        """The transcript's tokens, as if one job had made them."""
        count, task = 0, replace(self.task, seed=job.sampling.seed)
        for param, data in self.files.items():
            blocks = blocks_of(await run_in_media_pool(None, self.open, io.BytesIO(data), param))
            async with aclosing(transcribe(self.speech, pipeline, task, blocks)) as pieces:
                async for piece in pieces:
                    if self.max_tokens and count + len(piece.token_ids) >= self.max_tokens:
                        token_ids = piece.token_ids[: self.max_tokens - count]
                        yield GenerateResponse(token_ids=token_ids, finish_reason=FINISH_REASON_LENGTH)
                        return
                    count += len(piece.token_ids)
                    yield GenerateResponse(token_ids=piece.token_ids)
        yield GenerateResponse(finish_reason=FINISH_REASON_STOP)
