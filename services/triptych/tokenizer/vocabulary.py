"""Text to tokens and back, keeping apart the control tokens that a template wrote and those a user typed.

`escape` marks the typed ones. After rendering, the unmarked ones are renamed to aliases that nobody can
guess, the marks are dropped, and the whole prompt goes once through a tokenizer whose only control tokens
are the aliases. Ordinary text thus merges exactly as it does in transformers.
"""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from triptych.telemetry.traces import span

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, task_tokens: Sequence[str] = ()) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        added = tokenizer.get_added_tokens_decoder()
        self._added = {token_id: token.content for token_id, token in added.items()}
        self._control_ids = {
            token_id
            for token_id, token in added.items()
            if token.special and token.content not in task_tokens
        }
        controls = sorted((self._added[token_id] for token_id in self._control_ids), key=len, reverse=True)
        # Digits pass unchanged through a template's filters.
        self._mark, secret = (f"{secrets.randbits(96):029}" for _ in range(2))
        self._aliases = {control: f"\ufdd0{secret}{index}\ufdd1" for index, control in enumerate(controls)}
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._beginnings = {control[:length] for control in controls for length in range(1, len(control))}

        description = json.loads(tokenizer.to_str())
        for token in description["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
        self._is_byte_level = '"ByteLevel"' in json.dumps(description["decoder"])
        self._aliased = Tokenizer.from_str(json.dumps(description))
        self._true_ids = {
            self._aliased.token_to_id(self._aliases.get(token.content, token.content)): token_id
            for token_id, token in added.items()
        }

    def escape(self, text: str) -> str:
        """Also marks a control token's beginning at the text's end, which the next text could complete."""
        text = self._control.sub(lambda found: self._mark.join(found[0]), text)
        body = text.rstrip()
        if any(body[-length:] in self._beginnings for length in range(1, self.longest_token)):
            return body + self._mark + text[len(body) :]
        return text

    def escape_all(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape_all, value))
        return self.escape(value) if isinstance(value, str) else value

    def encode_rendered(self, text: str) -> list[int]:
        text = self._control.sub(lambda found: self._aliases[found[0]], text).replace(self._mark, "")
        return [self._true_ids.get(token, token) for token in _encode(self._aliased, text, add_special=False)]

    def encode_raw(self, text: str, add_special: bool = True) -> list[int]:
        return _encode(self._tokenizer, text, add_special)

    def decode(self, token_ids: Sequence[int], *, controls: bool = False) -> str:
        shown = [token for token in token_ids if controls or token not in self._control_ids]
        return self._tokenizer.decode(shown, skip_special_tokens=False)

    def spelling(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be part of a character."""
        name = self.token_name(token_id)
        if token_id in self._added:
            return name.encode()
        if self._is_byte_level:
            return bytes(_BYTES[character] for character in name)
        if lone := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(lone[1])
        return name.replace("\u2581", " ").encode()

    def token_name(self, token_id: int) -> str:
        """Empty for the rows with which a model pads its vocabulary."""
        return self._tokenizer.id_to_token(token_id) or ""

    def is_added(self, token: str) -> bool:
        return token in self._added.values()

    def is_control(self, token_id: int) -> bool:
        return token_id in self._control_ids

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)


def _encode(tokenizer: Tokenizer, text: str, add_special: bool) -> list[int]:
    # The batch call is the one that lets go of the GIL.
    with span("tokenize"):
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)
