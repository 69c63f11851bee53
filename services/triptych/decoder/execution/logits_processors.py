"""Everything that shapes logits before sampling, as one list of processors that runs on every device.

A processor's state depends only on the request and its tokens so far. Another decoder can therefore rebuild
it after a failover, and a verified draft gives the tokens that plain decoding would. No processor waits for
a GPU.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triptych.core.sampling import SamplingParams
from triptych.kernels.transfer import to_device

if TYPE_CHECKING:
    from triptych.decoder.execution.grammar import Grammar

_Entries = tuple[NDArray[np.int64], NDArray[np.float32]]
"""Token ids, and a value for each."""


@dataclass(frozen=True)
class SamplingContext:
    """The parts of a request from which its logits processors are built."""

    params: SamplingParams
    prompt_token_ids: Sequence[int] = ()
    grammar: "Grammar | None" = None
    """`params.grammar`, compiled."""


class LogitsProcessor:
    """Changes one request's logits at each position. A subclass implements `is_needed` and `apply`."""

    precedes_logprobs: ClassVar[bool] = False
    """Whether it runs before logprobs are computed. True only for a model's own rules, such as Whisper's."""

    def __init__(self, context: SamplingContext) -> None:
        self._params = context.params
        self._num_output_tokens = 0

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        """Whether a request with these parameters uses the processor."""
        raise NotImplementedError

    def apply(self, logits: Tensor) -> None:
        """Changes the float32 [vocab_size] logits of the next token in place."""
        raise NotImplementedError

    def advance(self, token_id: int) -> None:
        """Takes `token_id` as the request's next output token."""
        self._num_output_tokens += 1

    @classmethod
    def apply_batch(cls, processors: Mapping[int, Self], logits: Tensor) -> dict[int, Exception]:
        """Applies each processor to the row of `logits` that is its key. Returns the errors, by row."""
        errors = {}
        for row, processor in processors.items():
            try:
                processor.apply(logits[row])
            except Exception as error:
                errors[row] = error
        return errors


class _SparseProcessor(LogitsProcessor):
    """Changes the logits of a list of tokens. Many requests use these, so a batch is one indexed update."""

    def entries(self) -> _Entries:
        """The tokens to change, with a value for each. A token may be listed twice with the same value."""
        raise NotImplementedError

    @staticmethod
    def combine(logits: Tensor, values: Tensor) -> Tensor:
        """Returns the new logits of the listed tokens."""
        return logits + values

    @classmethod
    def apply_batch(cls, processors: Mapping[int, Self], logits: Tensor) -> dict[int, Exception]:
        token_ids, values = zip(*(processor.entries() for processor in processors.values()), strict=True)
        rows = np.repeat(list(processors), [len(each) for each in token_ids])
        indices = torch.from_numpy(np.stack([rows, np.concatenate(token_ids)]))
        index = tuple(to_device(indices, logits.device))
        all_values = to_device(torch.from_numpy(np.concatenate(values)), logits.device)
        logits[index] = cls.combine(logits[index], all_values)
        return {}


class TokenRuleProcessor(LogitsProcessor):
    """Applies a model's `TokenRule`s, such as Whisper's suppressed tokens and its language detection."""

    precedes_logprobs = True

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        self._token_ids = [torch.tensor(rule.token_ids, dtype=torch.int64) for rule in context.params.rules]

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return bool(params.rules)

    def apply(self, logits: Tensor) -> None:
        for rule, rule_token_ids in zip(self._params.rules, self._token_ids, strict=True):
            if not rule.start <= self._num_output_tokens < rule.end:
                continue
            token_ids = to_device(rule_token_ids, logits.device)
            if not rule.pick_best:
                logits.index_fill_(0, token_ids, -torch.inf)
                continue
            best_logit, best_index = logits.index_select(0, token_ids).max(dim=0, keepdim=True)
            logits.fill_(-torch.inf)
            logits.index_copy_(0, token_ids.index_select(0, best_index), best_logit)
            return


class TimestampProcessor(LogitsProcessor):
    """Holds Whisper's output to its form: text between pairs of timestamps that never decrease."""

    precedes_logprobs = True

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        assert context.params.timestamps
        self._rule = context.params.timestamps
        self._latest_timestamp = self._rule.timestamp_begin
        self._last_two_are_timestamps: list[bool] = []

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return params.timestamps is not None

    def advance(self, token_id: int) -> None:
        if self._num_output_tokens >= self._rule.start:
            is_timestamp = token_id >= self._rule.timestamp_begin
            self._last_two_are_timestamps = [*self._last_two_are_timestamps[-1:], is_timestamp]
        self._latest_timestamp = max(self._latest_timestamp, token_id)
        super().advance(token_id)

    def apply(self, logits: Tensor) -> None:
        rule = self._rule
        if self._num_output_tokens < rule.start:
            return
        text_logits = logits[: rule.timestamp_begin]
        timestamp_logits = logits[rule.timestamp_begin :]
        num_past_timestamps = self._latest_timestamp - rule.timestamp_begin
        if not self._last_two_are_timestamps:
            # The transcript opens with an early timestamp.
            text_logits.fill_(-torch.inf)
            timestamp_logits[rule.max_initial_timestamp_index + 1 :].fill_(-torch.inf)
        elif all(self._last_two_are_timestamps):
            # A segment has opened, so text follows.
            timestamp_logits.fill_(-torch.inf)
        elif self._last_two_are_timestamps[-1]:
            # A segment has closed, so the next opens or the transcript ends.
            text_logits[: rule.eos_token_id].fill_(-torch.inf)
            timestamp_logits[:num_past_timestamps].fill_(-torch.inf)
        else:
            timestamp_logits[: num_past_timestamps + 1].fill_(-torch.inf)
        # The probability of a timestamp is spread over many tokens, so their sum competes with the best text.
        prefers_timestamp = timestamp_logits.logsumexp(dim=0) > text_logits.amax()
        text_logits.masked_fill_(prefers_timestamp, -torch.inf)


class LogitBiasProcessor(_SparseProcessor):
    """Adds `logit_bias`."""

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        self._token_ids = np.fromiter(context.params.logit_bias, np.int64)
        self._biases = np.fromiter(context.params.logit_bias.values(), np.float32)

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return bool(params.logit_bias)

    def entries(self) -> _Entries:
        return self._token_ids, self._biases


class RepetitionPenaltyProcessor(_SparseProcessor):
    """Applies `repetition_penalty` to the tokens of the prompt and of the output so far."""

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        self._prompt_token_ids = np.unique(np.array(context.prompt_token_ids, np.int64))
        self._output_token_ids: set[int] = set()

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return params.repetition_penalty != 1

    def advance(self, token_id: int) -> None:
        self._output_token_ids.add(token_id)

    def entries(self) -> _Entries:
        token_ids = np.concatenate([self._prompt_token_ids, np.fromiter(self._output_token_ids, np.int64)])
        return token_ids, np.full(len(token_ids), self._params.repetition_penalty, np.float32)

    @staticmethod
    def combine(logits: Tensor, values: Tensor) -> Tensor:
        return torch.where(logits > 0, logits / values, logits * values)


class FrequencyPresencePenaltyProcessor(_SparseProcessor):
    """Subtracts `frequency_penalty` and `presence_penalty` from the tokens of the output so far."""

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        self._counts: Counter[int] = Counter()

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return bool(params.frequency_penalty or params.presence_penalty)

    def advance(self, token_id: int) -> None:
        self._counts[token_id] += 1

    def entries(self) -> _Entries:
        counts = np.fromiter(self._counts.values(), np.float32)
        penalties = self._params.frequency_penalty * counts + self._params.presence_penalty
        return np.fromiter(self._counts, np.int64), -penalties


class BadWordsProcessor(_SparseProcessor):
    """Bans the last token of each of `bad_words` whose other tokens end the output so far."""

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        self._last_tokens: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in context.params.bad_words:
            self._last_tokens[word[:-1]].append(word[-1])
        self._prefix_lengths = set(map(len, self._last_tokens))
        self._output_token_ids: list[int] = []

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return bool(params.bad_words)

    def advance(self, token_id: int) -> None:
        self._output_token_ids.append(token_id)

    def entries(self) -> _Entries:
        output = self._output_token_ids
        banned = []
        for length in self._prefix_lengths:
            if length <= len(output):
                banned += self._last_tokens.get(tuple(output[len(output) - length :]), [])
        return np.array(banned, np.int64), np.full(len(banned), -np.inf, np.float32)


class MinTokensProcessor(LogitsProcessor):
    """Bans the stop tokens until the output has `min_tokens`."""

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        self._stop_token_ids = torch.tensor(list(context.params.stop_token_ids), dtype=torch.int64)

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return params.min_tokens > 0

    def apply(self, logits: Tensor) -> None:
        if self._num_output_tokens < self._params.min_tokens:
            logits.index_fill_(0, to_device(self._stop_token_ids, logits.device), -torch.inf)


class GrammarProcessor(LogitsProcessor):
    """Bans the tokens that the request's grammar does not allow next."""

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        assert context.grammar
        self._grammar = context.grammar
        self._stop_token_ids = np.array(list(context.params.stop_token_ids), np.int64)

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return bool(params.grammar)

    def advance(self, token_id: int) -> None:
        if token_id not in self._params.stop_token_ids:
            self._grammar.advance(token_id)

    def apply(self, logits: Tensor) -> None:
        is_banned = torch.from_numpy(self._grammar.banned_tokens(len(logits), self._stop_token_ids))
        logits.masked_fill_(to_device(is_banned, logits.device), -torch.inf)


class ThinkingBudgetProcessor(LogitsProcessor):
    """Forces the token that ends the reasoning, once the reasoning has used up its budget."""

    def __init__(self, context: SamplingContext) -> None:
        super().__init__(context)
        assert context.params.thinking_budget
        self._budget = context.params.thinking_budget
        self._num_reasoning_tokens = 0
        self._has_started = self._budget.start_token_id is None
        self._has_ended = False

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        return params.thinking_budget is not None

    def advance(self, token_id: int) -> None:
        self._has_started |= token_id == self._budget.start_token_id
        self._has_ended |= token_id in (self._budget.end_token_id, self._budget.tool_call_token_id)
        self._num_reasoning_tokens += self._has_started

    def apply(self, logits: Tensor) -> None:
        is_reasoning = self._has_started and not self._has_ended
        if not is_reasoning or self._num_reasoning_tokens < self._budget.max_tokens:
            return
        end_token_id = self._budget.end_token_id
        # A grammar bans the token in the middle of a character, and it is then forced a token later.
        is_allowed = logits[end_token_id].isfinite()
        logits[:end_token_id].masked_fill_(is_allowed, -torch.inf)
        logits[end_token_id + 1 :].masked_fill_(is_allowed, -torch.inf)


LOGITS_PROCESSORS: tuple[type[LogitsProcessor], ...] = (
    TokenRuleProcessor,
    TimestampProcessor,
    LogitBiasProcessor,
    RepetitionPenaltyProcessor,
    FrequencyPresencePenaltyProcessor,
    BadWordsProcessor,
    MinTokensProcessor,
    GrammarProcessor,
    ThinkingBudgetProcessor,
)
"""Every kind of processor, in the order in which they are applied."""
