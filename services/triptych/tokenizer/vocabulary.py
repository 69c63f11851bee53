"""Text to tokens and back, keeping apart the control tokens that a template wrote and those a user typed.

`escape` marks the typed ones. After rendering, the unmarked ones are renamed to aliases that nobody can
guess, the marks are dropped, and the whole prompt goes once through a tokenizer whose only control tokens
are the aliases. Ordinary text thus merges exactly as it does in transformers.
"""

import json
import re
import secrets
from collections.abc import Sequence

from tokenizers import Tokenizer


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.longest_token = max(map(len, tokenizer.get_vocab()))
        added = tokenizer.get_added_tokens_decoder()
        controls = sorted((token.content for token in added.values() if token.special), key=len, reverse=True)
        self._control_ids = {token_id for token_id, token in added.items() if token.special}
        # Digits pass unchanged through a template's filters.
        self._mark, secret = (f"{secrets.randbits(96):029}" for _ in range(2))
        self._aliases = {control: f"\ufdd0{secret}{index}\ufdd1" for index, control in enumerate(controls)}
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._beginnings = {control[:length] for control in controls for length in range(1, len(control))}

        description = json.loads(tokenizer.to_str())
        for token in description["added_tokens"]:
            token["content"] = self._aliases.get(token["content"], token["content"])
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

    def encode_rendered(self, text: str) -> list[int]:
        text = self._control.sub(lambda found: self._aliases[found[0]], text).replace(self._mark, "")
        return [self._true_ids.get(token, token) for token in _encode(self._aliased, text, add_special=False)]

    def encode_raw(self, text: str) -> list[int]:
        return _encode(self._tokenizer, text, add_special=True)

    def decode(self, token_ids: Sequence[int], *, controls: bool = False) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=not controls)

    def is_control(self, token_id: int) -> bool:
        return token_id in self._control_ids

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)


def _encode(tokenizer: Tokenizer, text: str, add_special: bool) -> list[int]:
    # The batch call is the one that lets go of the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)
