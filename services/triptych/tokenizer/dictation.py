"""A conversation with a speech model, which answers with the transcript of the last turn's recordings."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace

from triptych.core.errors import invalid
from triptych.internal.v1.decoder_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, GenerateResponse
from triptych.tokenizer.job import Job
from triptych.tokenizer.media.sources import Source, file_bytes
from triptych.tokenizer.pipeline import Pipeline
from triptych.tokenizer.questions import Question, Reading
from triptych.tokenizer.speech import Recording, Speech
from triptych.tokenizer.transcripts import transcribe
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import GenerateRequest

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
    speech: Speech
    vocabulary: Vocabulary
    question: Question
    recordings: list[Recording]
    max_tokens: int | None

    @classmethod
    def read(
        cls, speech: Speech, vocabulary: Vocabulary, request: GenerateRequest, sources: Mapping[str, Source]
    ) -> "Dictation":
        asked = request.sampling
        if asked.HasField("max_tokens") and asked.max_tokens < 1:
            raise invalid("max_tokens", f"must be at least 1, not {asked.max_tokens}")
        task = speech.task(None, asked.temperature)
        if asked.HasField("seed"):
            task = replace(task, sampling=replace(task.sampling, seed=asked.seed))
        question = Question(task, replace(Reading.of(asked), strips_start=True))
        recordings = [speech.read(file_bytes(source, param), param) for param, source in sources.items()]
        return cls(speech, vocabulary, question, recordings, asked.max_tokens or None)

    async def generate(self, pipeline: Pipeline, task: Job) -> AsyncGenerator[GenerateResponse]:
        """The transcript's tokens, as if one job had made them."""
        count = 0
        for recording in self.recordings:
            async with aclosing(
                transcribe(pipeline, self.vocabulary, self.speech, task, recording)
            ) as pieces:
                async for piece in pieces:
                    if self.max_tokens and count + len(piece.token_ids) >= self.max_tokens:
                        token_ids = piece.token_ids[: self.max_tokens - count]
                        yield GenerateResponse(token_ids=token_ids, finish_reason=FINISH_REASON_LENGTH)
                        return
                    count += len(piece.token_ids)
                    yield GenerateResponse(token_ids=piece.token_ids)
        yield GenerateResponse(finish_reason=FINISH_REASON_STOP)
