"""Decodes a clip, and again at higher temperatures if it loops or is unlikely."""

import math
from contextlib import aclosing
from dataclasses import dataclass, replace

from triptych.internal.v1.decoder_pb2 import GenerateResponse
from triptych.tokenizer.job import Media, ProcessedRequest
from triptych.tokenizer.speech.phrases import Figures, compression_ratio
from triptych.tokenizer.speech.transcriber import Task
from triptych.tokenizer.speech.window_model import WindowModel
from triptych.tokenizer.stages.pipeline import Pipeline

# The thresholds and temperatures of Whisper's authors.
_LOOPING_RATIO, _UNLIKELY_LOGPROB, _NO_SPEECH_PROB = 2.4, -1.0, 0.6
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


@dataclass(frozen=True)
class Decode:
    token_ids: list[int]
    """The text's, and timestamps."""
    language: str
    figures: Figures

    @property
    def loops(self) -> bool:
        return self.figures.compression_ratio > _LOOPING_RATIO

    @property
    def is_unlikely(self) -> bool:
        return self.figures.avg_logprob < _UNLIKELY_LOGPROB

    @property
    def is_silence(self) -> bool:
        return self.is_unlikely and self.figures.no_speech_prob > _NO_SPEECH_PROB


async def best_decode(
    pipeline: Pipeline, model: WindowModel, task: Task, media: Media, start: float, *, timed: bool
) -> Decode | None:
    """None if nobody speaks."""
    decodes = list[Decode]()
    for temperature in (task.temperature, *(each for each in _TEMPERATURES if each > task.temperature)):
        attempt = replace(task, temperature=temperature, seed=task.seed ^ len(decodes))
        output = await run_whole(pipeline, model.job(attempt, media, timed))
        decodes.append(decode := _judge(model, output, temperature, start))
        # A hot decode is unlikely whatever was said.
        if decodes[0].is_silence:
            return None
        if not (decode.loops or decode.is_unlikely):
            return decode
    return max(decodes, key=lambda each: (not each.loops, each.figures.avg_logprob))


def _judge(model: WindowModel, output: GenerateResponse, temperature: float, start: float) -> Decode:
    tokens = model.preprocessor
    text = [token for token in output.token_ids if token < tokens.first_control_token]
    kept = [
        each for each in output.token_ids if not tokens.first_control_token <= each < tokens.first_timestamp
    ]
    figures = Figures(
        round(start, 3),
        temperature,
        sum(each.chosen for each in output.logprobs) / (len(kept) + 1),
        compression_ratio(model.vocabulary.decode(text).strip()),
        math.exp(output.logprobs[0].no_speech),
    )
    return Decode(kept, tokens.language_among(output.token_ids), figures)


async def run_whole(pipeline: Pipeline, job: ProcessedRequest) -> GenerateResponse:
    whole = GenerateResponse()
    async with aclosing(pipeline.generate(job)) as updates:
        async for update in updates:
            whole.MergeFrom(update)
    return whole
