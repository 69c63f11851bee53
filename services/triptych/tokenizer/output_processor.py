"""Turns the decoder's tokens into responses: reasoning, text, tool calls and log-probabilities."""

import asyncio
import hashlib
import struct
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from triptych.core.errors import InternalError
from triptych.core.streams import merge
from triptych.internal.v1 import decoder_pb2
from triptych.tokenizer.detokenizer import IncrementalDetokenizer
from triptych.tokenizer.parsers.reasoning import ReasoningParser
from triptych.tokenizer.parsers.tool_parser import ToolParser, make_tool_parser
from triptych.tokenizer.repetition import RepetitionDetector
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import (
    FINISH_REASON_REPETITION,
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FINISH_REASON_UNSPECIFIED,
    FinishReason,
    GenerateResponse,
    TokenLogprob,
    TokenLogprobs,
    Usage,
)

GenerateTokens = Callable[[ProcessedRequest], AsyncGenerator[decoder_pb2.GenerateResponse]]
"""A function that runs a request and streams its tokens, such as `Pipeline.generate`."""

_MAX_TOKENS_PER_RESPONSE = 256
_MAX_TOKENS_WITH_LOGPROBS = 16
"""Each choice may have two responses waiting for a slow client, and a token may have 21 log-probabilities."""


class OutputProcessor:
    """Runs one request's choices concurrently, and streams their responses with the usage so far."""

    def __init__(self, request: ProcessedRequest, vocabulary: Vocabulary, generate: GenerateTokens) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._generate = generate
        self._usage = Usage(prompt_tokens=len(request.prompt.token_ids))
        self._prompt_is_cached = asyncio.Event()
        self._turn = asyncio.Lock()
        self._unsent_keywords = request.output.unenforced_keywords

    def stream(self) -> AsyncGenerator[GenerateResponse]:
        """Yields the responses of all choices as they come. Closing the stream aborts the request."""
        return merge([self._stream_choice(index) for index in range(self._request.output.num_choices)])

    async def _stream_choice(self, index: int) -> AsyncGenerator[GenerateResponse]:
        request = self._request
        if index > 0:
            request = _with_choice_seed(request, index)
            # The other choices reuse the first one's prefill through the prefix cache.
            await self._prompt_is_cached.wait()
            await self._wait_for_turn()
        has_logprobs = request.sampling.logprobs is not None
        max_tokens = _MAX_TOKENS_WITH_LOGPROBS if has_logprobs else _MAX_TOKENS_PER_RESPONSE
        choice = ChoiceState(index, request, self._vocabulary)
        async with aclosing(self._generate(request)) as outputs:
            async for output in outputs:
                if not self._prompt_is_cached.is_set():
                    self._usage.cached_tokens = output.cached_tokens
                    self._prompt_is_cached.set()
                num_tokens = len(output.token_ids)
                # An output without tokens still makes a response, since it may have the finish reason.
                for start in range(0, max(num_tokens, 1), max_tokens):
                    if num_tokens >= max_tokens or output.prompt_logprobs:
                        await self._wait_for_turn()
                    end = start + max_tokens
                    num_earlier_reasoning_tokens = choice.num_reasoning_tokens
                    response = choice.process_tokens(
                        token_ids=output.token_ids[start:end],
                        logprobs=output.logprobs[start:end],
                        finish_reason=output.finish_reason
                        if end >= num_tokens
                        else FINISH_REASON_UNSPECIFIED,
                    )
                    if request.sampling.prompt_logprobs is not None:
                        choice.add_prompt_logprobs(output.prompt_logprobs, response)
                    self._usage.completion_tokens += len(response.token_ids)
                    self._usage.reasoning_tokens += choice.num_reasoning_tokens - num_earlier_reasoning_tokens
                    response.usage.CopyFrom(self._usage)
                    response.unenforced_keywords.extend(self._unsent_keywords)
                    self._unsent_keywords = ()
                    yield response
                    if response.finish_reason:
                        return
        raise InternalError("the decoder's stream ended before the answer did")

    async def _wait_for_turn(self) -> None:
        """Lets one choice go on in each pass of the event loop, where all of them at once would stall it."""
        async with self._turn:
            await asyncio.sleep(0)


def _with_choice_seed(request: ProcessedRequest, index: int) -> ProcessedRequest:
    """Returns the request with a seed derived from its own seed and a choice's index."""
    digest = hashlib.blake2b(struct.pack("<qq", request.sampling.seed, index), digest_size=7).digest()
    return replace(request, sampling=replace(request.sampling, seed=int.from_bytes(digest)))


class ChoiceState:
    """The detokenizer, parsers and pending log-probabilities of one choice."""

    def __init__(self, index: int, request: ProcessedRequest, vocabulary: Vocabulary) -> None:
        options = request.output
        self._index = index
        self._options = options
        self._sampling = request.sampling
        self._vocabulary = vocabulary
        self._tool_parser: ToolParser | None = None
        self._reasoning_parser: ReasoningParser | None = None
        markers: list[str] = []
        tool_call_start = None
        if options.tool_call_rules:
            call_format = options.tool_call_rules.format
            self._tool_parser = make_tool_parser(options.tool_call_rules)
            markers += call_format.tokens
            tool_call_start = call_format.start
        if options.reasoning_rules:
            self._reasoning_parser = ReasoningParser(options.reasoning_rules, tool_call_start)
            markers += [options.reasoning_rules.format.start, options.reasoning_rules.format.end]
        self._marker_token_ids = set(map(vocabulary.token_id, markers))
        self.num_reasoning_tokens = 0
        """The number of tokens after which the output was within its reasoning."""
        self._detokenizer = IncrementalDetokenizer(
            vocabulary,
            stop_strings=options.stop_strings,
            eos_strings=options.eos_strings,
            include_stop_str_in_output=options.include_stop_str_in_output,
            skip_special_tokens=False,
            prompt_token_ids=request.prompt.token_ids if options.continues_prompt else (),
        )
        self._repetition_detector = None
        if options.repetition_detection:
            self._repetition_detector = RepetitionDetector(options.repetition_detection)
        self._prompt_token_ids = request.prompt.token_ids
        self._num_prompt_logprobs = 0
        self._num_tokens = 0
        self._num_emitted_chars = 0
        # (offset of a token's text, its log-probabilities). Each waits until its text is emitted, since a
        # stop string may yet remove that text.
        self._pending_logprobs: deque[tuple[int, TokenLogprobs]] = deque()

    def process_tokens(
        self, token_ids: Sequence[int], logprobs: Sequence[decoder_pb2.Logprobs], finish_reason: int
    ) -> GenerateResponse:
        """Returns the response for new tokens. `logprobs` has an entry for each token, or is empty.

        `finish_reason` is the decoder's. A stop string, a tool call or a loop may finish the choice sooner.
        """
        response = GenerateResponse(index=self._index)
        for position, token_id in enumerate(token_ids):
            response.token_ids.append(token_id)
            self._num_tokens += 1
            # Evaluation harnesses find the prompt's tokens by counting from the end, so none may be missing.
            reports_every_token = self._sampling.prompt_logprobs is not None
            if logprobs and reports_every_token:
                response.logprobs.append(self._to_token_logprobs(token_id, logprobs[position]))
            if self._is_shown(token_id):
                if logprobs and not reports_every_token:
                    token_logprobs = self._to_token_logprobs(token_id, logprobs[position])
                    self._pending_logprobs.append((self._detokenizer.num_decoded_chars, token_logprobs))
                text = self._detokenizer.push(token_id, check_stop_strings=self._stop_strings_apply())
                self._emit(text, response)
                if self._reasoning_parser and self._reasoning_parser.is_reasoning:
                    self.num_reasoning_tokens += 1
            if self._has_stopped():
                finish_reason = FINISH_REASON_STOP
                break
            if self._repetition_detector and self._is_repeating(self._repetition_detector, token_id):
                finish_reason = FINISH_REASON_REPETITION
                break
        if finish_reason:
            self._emit(self._detokenizer.flush(), response, is_last=True)
            if self._has_stopped():
                finish_reason = FINISH_REASON_STOP
            if finish_reason == FINISH_REASON_STOP and self._tool_parser and self._tool_parser.num_calls:
                finish_reason = FINISH_REASON_TOOL_CALLS
            response.finish_reason = FinishReason.ValueType(finish_reason)
            if self._detokenizer.stop_string in self._options.stop_strings:
                response.stop_string = self._detokenizer.stop_string
        return response

    def add_prompt_logprobs(
        self, logprobs: Sequence[decoder_pb2.Logprobs], response: GenerateResponse
    ) -> None:
        """Adds the log-probabilities of the prompt's next tokens. The decoder sends none for the first."""
        if not self._num_prompt_logprobs:
            response.prompt_logprobs.add(chosen=self._to_token_logprob(self._prompt_token_ids[0], 0))
            self._num_prompt_logprobs = 1
        for position in logprobs:
            token_logprobs = self._to_token_logprobs(
                self._prompt_token_ids[self._num_prompt_logprobs], position
            )
            token_logprobs.chosen.rank = position.rank
            for rank, token in enumerate(token_logprobs.top, 1):
                token.rank = rank
            response.prompt_logprobs.append(token_logprobs)
            self._num_prompt_logprobs += 1

    def _is_repeating(self, detector: RepetitionDetector, token_id: int) -> bool:
        is_repeating = detector.push(token_id)
        is_last = token_id in self._sampling.stop_token_ids
        return is_repeating and not is_last and self._num_tokens >= self._sampling.min_tokens

    def _is_shown(self, token_id: int) -> bool:
        """Returns whether a token contributes text and log-probabilities to the output."""
        if token_id in self._sampling.stop_token_ids and not self._options.include_stop_str_in_output:
            return False
        if self._options.skip_special_tokens and self._vocabulary.is_special(token_id):
            return token_id in self._marker_token_ids
        return True

    def _stop_strings_apply(self) -> bool:
        # Stop strings are for content, and never cut a tool call short.
        if self._tool_parser and self._tool_parser.has_started:
            return False
        return self._num_tokens > self._sampling.min_tokens

    def _has_stopped(self) -> bool:
        return self._detokenizer.has_stopped or bool(self._tool_parser and self._tool_parser.is_done)

    def _emit(self, text: str, response: GenerateResponse, is_last: bool = False) -> None:
        """Parses detokenized text into `response`, and adds its tokens' log-probabilities."""
        if self._options.strip_leading_whitespace and not self._num_emitted_chars:
            text = text.lstrip()
        self._num_emitted_chars += len(text)
        while self._pending_logprobs and self._pending_logprobs[0][0] < self._num_emitted_chars:
            _, token_logprobs = self._pending_logprobs.popleft()
            response.logprobs.append(token_logprobs)
        if self._reasoning_parser:
            reasoning, text = self._reasoning_parser.push(text, is_last)
            response.reasoning += reasoning
        if self._tool_parser:
            text, deltas = self._tool_parser.push(text, is_last)
            response.tool_calls.extend(deltas)
        response.text += text

    def _to_token_logprobs(self, token_id: int, logprobs: decoder_pb2.Logprobs) -> TokenLogprobs:
        """Converts the decoder's log-probabilities to the public message, which has each token's bytes."""
        top = [
            self._to_token_logprob(top_token_id, logprob)
            for top_token_id, logprob in zip(logprobs.top_token_ids, logprobs.top, strict=True)
        ]
        return TokenLogprobs(chosen=self._to_token_logprob(token_id, logprobs.chosen), top=top)

    def _to_token_logprob(self, token_id: int, logprob: float) -> TokenLogprob:
        return TokenLogprob(token_id=token_id, utf8=self._vocabulary.token_bytes(token_id), logprob=logprob)
