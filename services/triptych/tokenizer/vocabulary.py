"""Text to token ids and back, keeping the special tokens that a template wrote apart from those a user typed.

`Vocabulary.escape` breaks up the typed ones with a secret marker. After the template is rendered, the special
tokens that are still whole are renamed to secret aliases, the markers are dropped, and the prompt goes once
through a tokenizer whose only special tokens are the aliases. Ordinary text thus merges exactly as it does in
transformers.
"""

import json
import re
import secrets
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.limits import MAX_TOKENIZE_LENGTH
from triptych.telemetry.traces import span

_BYTE_DECODER = {character: byte for byte, character in bytes_to_unicode().items()}
"""The byte that each character stands for in a byte-level BPE vocabulary."""
_BYTE_FALLBACK_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_METASPACE = "\u2581"
_NEVER_MATCHES = "(?!)"
_PIECE_LENGTH = 1 << 15
"""The characters that are tokenized at a time to count the tokens of a long text."""
_MAX_TOKENS_PER_CUT = 128
"""More tokens than cutting a text in two ever adds to it."""
_LONG_TEXT_LENGTH = 1 << 17
_LONG_TEXT_LOCK = threading.Lock()
"""Lets one thread at a time tokenize a long text, which takes up to 400 bytes for each token."""


class Vocabulary:
    """A model's tokenizer, with escaping of the special tokens that users type.

    `task_tokens` are special tokens to treat as text: users may type them, and outputs show them.
    """

    def __init__(self, tokenizer: Tokenizer, task_tokens: Sequence[str] = ()) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.max_token_length = max(map(len, tokenizer.get_vocab()))
        """The number of characters in the longest token."""

        added_tokens = tokenizer.get_added_tokens_decoder()
        self._added_tokens = {token_id: token.content for token_id, token in added_tokens.items()}
        self._special_token_ids = {
            token_id
            for token_id, token in added_tokens.items()
            if token.special and token.content not in task_tokens
        }
        special_tokens = [self._added_tokens[token_id] for token_id in self._special_token_ids]
        special_tokens.sort(key=len, reverse=True)
        self._special_token_pattern = re.compile("|".join(map(re.escape, special_tokens)) or _NEVER_MATCHES)
        self._special_token_prefixes = {
            token[:length] for token in special_tokens for length in range(1, len(token))
        }
        self._special_token_initials = {token[0] for token in special_tokens}

        self._escape_marker = _random_digits()
        secret = _random_digits()
        self._aliases = {token: f"\ufdd0{secret}{index}\ufdd1" for index, token in enumerate(special_tokens)}
        config = json.loads(tokenizer.to_str())
        for token in config["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        if config["model"]["type"] == "Unigram":
            # Such a model would find the special tokens among its own pieces.
            for piece in config["model"]["vocab"]:
                piece[0] = self._aliases.get(piece[0], piece[0])
        self._aliased_tokenizer = Tokenizer.from_str(json.dumps(config))
        # The aliased tokenizer may number its added tokens differently.
        self._original_token_ids = {}
        for token_id, content in self._added_tokens.items():
            aliased_token_id = self._aliased_tokenizer.token_to_id(self._aliases.get(content, content))
            self._original_token_ids[aliased_token_id] = token_id
        self._is_byte_level = '"ByteLevel"' in json.dumps(config["decoder"])

    def escape(self, text: str) -> str:
        """Marks the special tokens in a user's text, so that `encode_rendered` encodes them as plain text."""
        text = self._special_token_pattern.sub(lambda match: self._escape_marker.join(match[0]), text)
        # The next text could complete a special token that begins at the end of this one.
        stripped = text.rstrip()
        if self._special_token_initials.isdisjoint(stripped[-self.max_token_length :]):
            return text
        suffixes = (stripped[-length:] for length in range(1, self.max_token_length))
        if self._special_token_prefixes.isdisjoint(suffixes):
            return text
        return stripped + self._escape_marker + text[len(stripped) :]

    def escape_json(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(member) for key, member in value.items()}
        if isinstance(value, list):
            return list(map(self.escape_json, value))
        if isinstance(value, str):
            return self.escape(value)
        return value

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes a chat template's output, in which every text from the user has been escaped."""
        text = self._special_token_pattern.sub(lambda match: self._aliases[match[0]], text)
        text = text.replace(self._escape_marker, "")
        token_ids = _encode(self._aliased_tokenizer, text, add_special_tokens=False)
        return [self._original_token_ids.get(token_id, token_id) for token_id in token_ids]

    def encode_raw(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes a text as the model's own tokenizer does, so special tokens in it stay special."""
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_plain(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes texts in which special tokens are ordinary text, and adds no tokens to them."""
        with _lock_if_long(sum(map(len, texts))):
            encodings = self._aliased_tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        original_ids = self._original_token_ids
        return [[original_ids.get(token_id, token_id) for token_id in each.ids] for each in encodings]

    def first_tokens(self, text: str, max_tokens: int) -> str:
        """Returns the start of a plain text that has `max_tokens`, or all of a shorter one."""
        start = text[: min(max_tokens * self.max_token_length, MAX_TOKENIZE_LENGTH)]
        with _lock_if_long(len(start)):
            [encoding] = self._aliased_tokenizer.encode_batch([start], add_special_tokens=False)
        if len(encoding) <= max_tokens:
            return start
        cut, _ = encoding.offsets[max_tokens]
        return start[:cut]

    def added_token_runs(self, num_texts: int) -> tuple[list[list[int]], bool]:
        """Returns the tokens that the tokenizer adds before, between and after one text or a pair.

        Also returns whether the last text and the tokens after it have the token type 1.
        """
        encoding = self._tokenizer.encode("a", "a" if num_texts == 2 else None)
        runs: list[list[int]] = [[] for _ in range(num_texts + 1)]
        run_index = 0
        for token_id, text_index in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if text_index is None:
                runs[run_index].append(token_id)
            else:
                run_index = text_index + 1
        return runs, bool(encoding.type_ids[-1])

    def encode_word(self, word: str) -> set[tuple[int, ...]]:
        """Returns a word's tokens at the start of a text and after a space. Special tokens stay special."""
        word = word.lstrip() or word
        encodings = self._tokenizer.encode_batch_fast([word, f" {word}"], add_special_tokens=False)
        return {tuple(encoding.ids) for encoding in encodings}

    def count_tokens(self, text: str) -> int:
        """Returns the number of tokens in a plain text. Use `has_more_tokens` first if it may be long."""
        with _lock_if_long(len(text)):
            [encoding] = self._aliased_tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return len(encoding)

    def has_more_tokens(self, text: str, limit: int) -> bool:
        """Returns whether a plain text surely has more than `limit` tokens. It may miss a slight excess.

        It takes little memory, and stops at the limit, so it may be given a text of any length.
        """
        # A token has at least one byte.
        if len(text) <= limit and len(text.encode()) <= limit:
            return False
        num_tokens = 0
        for start in range(0, len(text), _PIECE_LENGTH):
            raise_if_cancelled()
            [encoding] = self._aliased_tokenizer.encode_batch_fast([text[start : start + _PIECE_LENGTH]])
            num_tokens += len(encoding) - _MAX_TOKENS_PER_CUT
            if num_tokens > limit:
                return True
        return False

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Returns the text of the tokens. Task tokens are never skipped."""
        if skip_special_tokens:
            token_ids = [token_id for token_id in token_ids if token_id not in self._special_token_ids]
        if len(token_ids) < _PIECE_LENGTH:
            return self._tokenizer.decode(list(token_ids), skip_special_tokens=False)
        with _LONG_TEXT_LOCK:
            # Only the batch call releases the GIL.
            [text] = self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the UTF-8 bytes that a token adds to a text, which may be only part of a character."""
        token = self.token_name(token_id)
        if token_id in self._added_tokens:
            return token.encode()
        if self._is_byte_level:
            return bytes(_BYTE_DECODER[character] for character in token)
        if match := _BYTE_FALLBACK_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace(_METASPACE, " ").encode()

    def token_name(self, token_id: int) -> str:
        """Returns a token as the vocabulary spells it, or "" for an id that is only padding."""
        return self._tokenizer.id_to_token(token_id) or ""

    def token_id(self, token: str) -> int | None:
        """Returns a token's id, or None if the vocabulary lacks it."""
        return self._tokenizer.token_to_id(token)

    def is_added(self, token: str) -> bool:
        """Returns whether `token` is one of the tokenizer's added tokens, special or not."""
        return token in self._added_tokens.values()

    def is_special(self, token_id: int) -> bool:
        """Returns whether a token is special, which means that users cannot type it and outputs skip it."""
        return token_id in self._special_token_ids


def _lock_if_long(num_chars: int) -> AbstractContextManager[Any]:
    return _LONG_TEXT_LOCK if num_chars > _LONG_TEXT_LENGTH else nullcontext()


def _random_digits() -> str:
    """Returns a string that nobody can guess, made of digits so that a template's filters leave it alone."""
    return f"{secrets.randbits(96):029}"


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    with span("tokenize"), _lock_if_long(len(text)):
        # Only the batch call releases the GIL.
        [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)
