"""Runs a question's choices side by side, and gives their pieces as they come."""

import asyncio
import hashlib
import struct
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from triptych.core.errors import InternalError
from triptych.core.streams import merge
from triptych.internal.v1 import decoder_pb2
from triptych.tokenizer.answers.choice import Choice
from triptych.tokenizer.answers.question import Question
from triptych.tokenizer.job import ProcessedRequest
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import GenerateResponse, Usage

Generate = Callable[[ProcessedRequest], AsyncGenerator[decoder_pb2.GenerateResponse]]
_MAX_TOKENS_AT_ONCE = 256
"""With their log-probabilities, far more would pass a client's message limit."""


def answer(
    generate: Generate, vocabulary: Vocabulary, question: Question
) -> AsyncGenerator[GenerateResponse]:
    usage, prompt_is_cached = Usage(prompt_tokens=len(question.job.prompt.token_ids)), asyncio.Event()

    async def pieces(index: int) -> AsyncGenerator[GenerateResponse]:
        if index:
            await prompt_is_cached.wait()
        choice = Choice(index, question, vocabulary)
        async with aclosing(generate(_for_choice(question.job, index))) as updates:
            async for update in updates:
                if not prompt_is_cached.is_set():
                    usage.cached_tokens = update.cached_tokens
                    prompt_is_cached.set()
                for start in range(0, len(update.token_ids) or 1, _MAX_TOKENS_AT_ONCE):
                    end = start + _MAX_TOKENS_AT_ONCE
                    finish = update.finish_reason if end >= len(update.token_ids) else 0
                    piece = choice.take(update.token_ids[start:end], update.logprobs[start:end], finish)
                    usage.completion_tokens += len(piece.token_ids)
                    piece.usage.CopyFrom(usage)
                    yield piece
                    if piece.finish_reason:
                        return
        raise InternalError("the decoder's stream ended before the answer did")

    return merge([pieces(index) for index in range(question.reading.choices)])


def _for_choice(job: ProcessedRequest, index: int) -> ProcessedRequest:
    """The first choice is the one that the seed gives alone."""
    if not index:
        return job
    digest = hashlib.blake2b(struct.pack("<qq", job.sampling.seed, index), digest_size=7).digest()
    return replace(job, sampling=replace(job.sampling, seed=int.from_bytes(digest)))
