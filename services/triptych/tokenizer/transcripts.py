"""Runs a recording's jobs, and turns their tokens into a transcript."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from triptych.tokenizer.detokenizer import Detokenizer
from triptych.tokenizer.job import Job
from triptych.tokenizer.pipeline import Pipeline
from triptych.tokenizer.speech import Recording, Speech
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import TranscribeResponse, TranscriptionSummary


async def transcribe(
    pipeline: Pipeline, vocabulary: Vocabulary, speech: Speech, task: Job, recording: Recording
) -> AsyncGenerator[TranscribeResponse]:
    preprocessor, detokenizer, begun = speech.preprocessor, Detokenizer(vocabulary), False
    language = preprocessor.language_among(task.prompt.token_ids)
    for window in recording.windows:
        async with aclosing(pipeline.generate(speech.job(task, window))) as updates:
            async for update in updates:
                if not language and (language := preprocessor.language_among(tuple(update.token_ids))):
                    # The first window settles the language of the rest.
                    task = speech.task(language, task.sampling.temperature)
                token_ids = [token for token in update.token_ids if token < preprocessor.first_control_token]
                text = "".join(map(detokenizer.push, token_ids))
                if token_ids:
                    yield TranscribeResponse(text=text if begun else text.lstrip(), token_ids=token_ids)
                begun = begun or bool(text.strip())
    summary = TranscriptionSummary(language=language or "", duration_seconds=recording.seconds)
    yield TranscribeResponse(text=detokenizer.flush(), summary=summary)
