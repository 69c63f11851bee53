"""Tokenizes a pooling model's texts and pairs of texts, within its length or a request's."""

import string
from collections.abc import Sequence
from dataclasses import dataclass

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.errors import InvalidRequest, invalid
from triptych.core.limits import MAX_TOKENIZE_LENGTH
from triptych.core.prompt import TokenizedText
from triptych.models.pooling import PoolerSpec
from triptych.tokenizer.vocabulary import Vocabulary

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_TYPICAL_CHARS_PER_TOKEN = 8
_MARGIN_TOKENS = 128
"""More tokens than cutting a text changes at its end."""


@dataclass(frozen=True)
class LengthLimit:
    """The most tokens of one input, and whether a longer one is truncated rather than refused."""

    max_tokens: int
    truncates: bool

    def error(
        self, param: str, num_tokens: int, *, is_exact: bool = True, subject: str = "it"
    ) -> InvalidRequest:
        """Returns the refusal of an input that is too long, or that no truncation of its text would fit."""
        count = f"{subject} has {'' if is_exact else 'at least '}{num_tokens} tokens"
        if self.truncates:
            return invalid(
                param, f"even truncated, {count}, and truncate_prompt_tokens allows {self.max_tokens}"
            )
        context = f"the model's maximum context length is {self.max_tokens} tokens"
        return invalid(param, f"{count}, and {context}; shorten it, or give truncate_prompt_tokens")


@dataclass(frozen=True)
class TextTokens:
    """The first tokens of a text, without special ones: all of them, or more than any input can have."""

    token_ids: list[int]
    is_whole: bool


class TextTokenizer:
    """Prepares texts as the model's own pipeline does, and adds the tokenizer's special tokens."""

    def __init__(
        self, vocabulary: Vocabulary, pooler: PoolerSpec, context_length: int, pad_token_id: int
    ) -> None:
        self._vocabulary = vocabulary
        self._pooler = pooler
        self._context_length = context_length
        self._pad_token_id = pad_token_id
        (self.prefix, self.suffix), _ = vocabulary.added_token_runs(num_texts=1)
        self._pair_token_runs, self._has_token_types = vocabulary.added_token_runs(num_texts=2)

    def tokenize(self, text: str, param: str, prompt: str = "") -> TextTokens:
        """Returns the tokens of a prompt and a text. Of a very long text it reads only the start."""
        raise_if_cancelled()
        min_tokens = self._context_length + _MARGIN_TOKENS
        num_chars = min_tokens * _TYPICAL_CHARS_PER_TOKEN
        while True:
            start = prompt + text[:num_chars]
            [token_ids] = self._vocabulary.encode_plain([self._normalize(start)])
            is_whole = len(text) <= num_chars
            if is_whole or len(token_ids) > min_tokens:
                return TextTokens(token_ids, is_whole)
            if num_chars >= MAX_TOKENIZE_LENGTH:
                raise invalid(param, f"it has more than {num_chars} characters")
            num_chars *= 2

    def single(self, text: TextTokens, param: str, limit: LengthLimit, add_special_tokens: bool) -> list[int]:
        """Returns the model's input for one text."""
        prefix, suffix = (self.prefix, self.suffix) if add_special_tokens else ([], [])
        num_added = len(prefix) + len(suffix)
        room = limit.max_tokens - num_added
        if len(text.token_ids) > room:
            if not limit.truncates:
                raise limit.error(param, len(text.token_ids) + num_added, is_exact=text.is_whole)
            if room < 1:
                raise limit.error(param, num_added + 1)
        token_ids = prefix + text.token_ids[:room] + suffix
        if not token_ids:
            raise invalid(param, "it has no tokens")
        return token_ids

    def pair(self, query: TextTokens, document: TextTokens, param: str, limit: LengthLimit) -> TokenizedText:
        """Returns a cross-encoder's input. As in transformers, truncation shortens the longer text first."""
        prefix, middle, suffix = self._pair_token_runs
        num_added = len(prefix) + len(middle) + len(suffix)
        room = limit.max_tokens - num_added
        query_length = len(query.token_ids)
        document_length = len(document.token_ids)
        if query_length + document_length > room:
            if not limit.truncates:
                num_tokens = query_length + document_length + num_added
                is_exact = query.is_whole and document.is_whole
                raise limit.error(param, num_tokens, is_exact=is_exact, subject="with the query it")
            if room < 2:
                raise limit.error(param, num_added + 2)
            shorter = min(query_length, document_length, room // 2)
            query_length = room - shorter if query_length > document_length else shorter
            document_length = room - query_length
        second_segment = document.token_ids[:document_length] + suffix
        token_ids = prefix + query.token_ids[:query_length] + middle + second_segment
        return TokenizedText(token_ids, len(second_segment) if self._has_token_types else 0)

    def pad(self, token_ids: Sequence[int]) -> list[int]:
        """Adds the padding, if any, that the model was trained to attend to."""
        return [*token_ids, *[self._pad_token_id] * (self._pooler.padded_length - len(token_ids))]

    def _normalize(self, text: str) -> str:
        if self._pooler.lowercases:
            text = text.lower()
        return text.translate(_NO_PUNCTUATION) if self._pooler.strips_punctuation else text
