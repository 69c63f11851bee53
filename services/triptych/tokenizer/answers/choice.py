"""One choice of an answer: its tokens as text, tool calls and log-probabilities."""

from collections import deque
from collections.abc import Sequence

from triptych.internal.v1.decoder_pb2 import Logprobs
from triptych.tokenizer.answers.detokenizer import Detokenizer
from triptych.tokenizer.answers.question import Question
from triptych.tokenizer.chat.call_parser import CLOSE, OPEN, CallParser
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.inference_pb2 import (
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    FinishReason,
    GenerateResponse,
    TokenLogprob,
    TokenLogprobs,
)


class Choice:
    def __init__(self, index: int, question: Question, vocabulary: Vocabulary) -> None:
        self._index, self._vocabulary = index, vocabulary
        self._sampling, self._reading = question.job.sampling, question.reading
        reading = question.reading
        self._parser = CallParser(reading.calls) if reading.calls else None
        tags = {vocabulary.token_id(tag) for tag in (OPEN, CLOSE)} if reading.calls else set()
        self._detokenizer = Detokenizer(
            vocabulary,
            reading.stops,
            reading.turn_ends,
            keeps_stop=reading.keeps_stop,
            hides=lambda token: (
                not reading.shows_controls and vocabulary.is_control(token) and token not in tags
            ),
            after=question.job.prompt.token_ids if reading.continues_prompt else (),
        )
        self._tokens = self._released = 0
        # Each waits for its text, by the place where that begins, since a stop string may yet take it away.
        self._held_logprobs: deque[tuple[int, TokenLogprobs]] = deque()

    def take(self, token_ids: Sequence[int], logprobs: Sequence[Logprobs], finish: int) -> GenerateResponse:
        """`finish` is the decoder's reason. A stop string or a last call may end the choice before that."""
        response = GenerateResponse(index=self._index)
        for position, token in enumerate(token_ids):
            response.token_ids.append(token)
            self._tokens += 1
            if self._reading.keeps_stop or token not in self._sampling.stop_token_ids:
                if logprobs and not self._detokenizer.hides(token):
                    self._held_logprobs.append(
                        (self._detokenizer.decoded, self._spell(token, logprobs[position]))
                    )
                self._release(self._detokenizer.push(token, self._may_stop()), response)
            if self._has_stopped():
                finish = FINISH_REASON_STOP
                break
        if finish:
            self._release(self._detokenizer.flush(), response, last=True)
            finish = FINISH_REASON_STOP if self._has_stopped() else finish
            called = finish == FINISH_REASON_STOP and self._parser and self._parser.calls
            response.finish_reason = FINISH_REASON_TOOL_CALLS if called else FinishReason.ValueType(finish)
        return response

    def _may_stop(self) -> bool:
        """Stop strings are for text, and never cut a call."""
        return self._tokens > self._sampling.min_tokens and not (self._parser and self._parser.has_begun)

    def _has_stopped(self) -> bool:
        return self._detokenizer.stopped or bool(self._parser and self._parser.done)

    def _release(self, text: str, response: GenerateResponse, last: bool = False) -> None:
        if self._reading.strips_start and not self._released:
            text = text.lstrip()
        self._released += len(text)
        while self._held_logprobs and self._held_logprobs[0][0] < self._released:
            response.logprobs.append(self._held_logprobs.popleft()[1])
        if self._parser:
            text, deltas = self._parser.push(text, last)
            response.tool_calls.extend(deltas)
        response.text += text

    def _spell(self, token: int, logprobs: Logprobs) -> TokenLogprobs:
        chosen, *top = (
            TokenLogprob(token_id=each, utf8=self._vocabulary.spelling(each), logprob=value)
            for each, value in [
                (token, logprobs.chosen),
                *zip(logprobs.top_token_ids, logprobs.top, strict=True),
            ]
        )
        return TokenLogprobs(chosen=chosen, top=top)
