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
from triptych.tokenizer.parsers.reasoning import ReasoningParser
from triptych.tokenizer.parsers.tool_parser import ToolParser
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import (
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
_MAX_PENDING_TOKENS = 8
"""A character has at most four bytes, so one that is still incomplete after this many tokens is invalid."""
_NUM_PROMPT_CONTEXT_TOKENS = 4
_REPLACEMENT_CHARACTER = "\ufffd"
"""What a tokenizer decodes an incomplete or invalid UTF-8 sequence to."""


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
                    if num_tokens >= max_tokens:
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
            self._tool_parser = ToolParser(options.tool_call_rules)
            markers += [call_format.start, call_format.end, *call_format.inner_tokens]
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
        self._num_tokens = 0
        self._num_emitted_chars = 0
        # (offset of a token's text, its log-probabilities). Each waits until its text is emitted, since a
        # stop string may yet remove that text.
        self._pending_logprobs: deque[tuple[int, TokenLogprobs]] = deque()

    def process_tokens(
        self, token_ids: Sequence[int], logprobs: Sequence[decoder_pb2.Logprobs], finish_reason: int
    ) -> GenerateResponse:
        """Returns the response for new tokens. `logprobs` has an entry for each token, or is empty.

        `finish_reason` is the decoder's. A stop string or a complete tool call may finish the choice sooner.
        """
        response = GenerateResponse(index=self._index)
        for position, token_id in enumerate(token_ids):
            response.token_ids.append(token_id)
            self._num_tokens += 1
            if self._is_shown(token_id):
                if logprobs:
                    token_logprobs = self._to_token_logprobs(token_id, logprobs[position])
                    self._pending_logprobs.append((self._detokenizer.num_decoded_chars, token_logprobs))
                text = self._detokenizer.push(token_id, check_stop_strings=self._stop_strings_apply())
                self._emit(text, response)
                if self._reasoning_parser and self._reasoning_parser.is_reasoning:
                    self.num_reasoning_tokens += 1
            if self._has_stopped():
                finish_reason = FINISH_REASON_STOP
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


class IncrementalDetokenizer:
    """Decodes tokens one at a time. It returns only whole characters, and nothing after a stop string.

    The arguments are as in `OutputOptions`. The text continues that of `prompt_token_ids`, if any are given.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        stop_strings: Sequence[str] = (),
        eos_strings: Sequence[str] = (),
        include_stop_str_in_output: bool = False,
        skip_special_tokens: bool = True,
        prompt_token_ids: Sequence[int] = (),
    ) -> None:
        self.has_stopped = False
        """Whether a stop string has been found."""
        self.num_decoded_chars = 0
        """The number of characters decoded so far, including those held back."""
        self._vocabulary = vocabulary
        self._all_stop_strings = (*stop_strings, *eos_strings)
        self._eos_strings = eos_strings
        self.stop_string = ""
        """The stop string or EOS string that has ended the text."""
        self._include_stop_str_in_output = include_stop_str_in_output
        self._skip_special_tokens = skip_special_tokens
        # A token's text can depend on the token before it, so new tokens are decoded after a few old ones.
        self._prefix_token_ids = list(prompt_token_ids[-_NUM_PROMPT_CONTEXT_TOKENS:])
        # The new tokens, which stay here while their text ends in an incomplete character.
        self._pending_token_ids: list[int] = []
        # The number of characters already taken from the text of the prefix and the pending tokens.
        self._read_offset = len(self._decode(self._prefix_token_ids).rstrip(_REPLACEMENT_CHARACTER))
        # Text that is held back because it may be the beginning of a stop string.
        self._held_text = ""

    def push(self, token_id: int, check_stop_strings: bool = True) -> str:
        """Adds a token, and returns the text that has become final. `eos_strings` are always checked."""
        if self._skip_special_tokens and self._vocabulary.is_special(token_id):
            return ""
        self._pending_token_ids.append(token_id)
        text = self._unread_text()
        if text.endswith(_REPLACEMENT_CHARACTER):
            # The characters before the incomplete one are final, and may complete a stop string.
            if len(self._pending_token_ids) > _MAX_PENDING_TOKENS:
                text = text[:-1]
            else:
                text = text.rstrip(_REPLACEMENT_CHARACTER)
            self._read_offset += len(text)
        else:
            self._prefix_token_ids = self._pending_token_ids
            self._pending_token_ids = []
            self._read_offset = len(self._decode(self._prefix_token_ids))
        return self._apply_stop_strings(text, check_stop_strings)

    def flush(self) -> str:
        """Returns the remaining text, once no more tokens will come."""
        if self.has_stopped:
            return ""
        text = self._apply_stop_strings(self._unread_text(), check_stop_strings=True)
        return text if self.has_stopped else text + self._held_text

    def _unread_text(self) -> str:
        return self._decode(self._prefix_token_ids + self._pending_token_ids)[self._read_offset :]

    def _decode(self, token_ids: list[int]) -> str:
        return self._vocabulary.decode(token_ids, skip_special_tokens=False)

    def _apply_stop_strings(self, new_text: str, check_stop_strings: bool) -> str:
        """Returns the text up to the first stop string, or else up to where one may be beginning."""
        self.num_decoded_chars += len(new_text)
        if not self._all_stop_strings:
            return new_text
        text = self._held_text + new_text
        stop_strings = self._all_stop_strings if check_stop_strings else self._eos_strings
        matches = [(text.find(stop), len(stop)) for stop in stop_strings if stop in text]
        if matches:
            self.has_stopped = True
            start, length = min(matches)
            self.stop_string = text[start : start + length]
            return text[: start + length] if self._include_stop_str_in_output else text[:start]
        hold_from = self._find_partial_stop_string(text)
        self._held_text = text[hold_from:]
        return text[:hold_from]

    def _find_partial_stop_string(self, text: str) -> int:
        """Returns the start of the longest ending of `text` that more text could make a stop string."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) and stop != ending for stop in self._all_stop_strings):
                return start
        return len(text)
