"""Decodes an output's tokens as they come, and ends its text at a stop string."""

from collections.abc import Sequence

from triptych.tokenizer.vocabulary import Vocabulary

_MAX_PENDING_TOKENS = 8
"""A character has at most four bytes, so one that is still incomplete after this many tokens is invalid."""
_NUM_PROMPT_CONTEXT_TOKENS = 4
_REPLACEMENT_CHARACTER = "\ufffd"
"""What a tokenizer decodes an incomplete or invalid UTF-8 sequence to."""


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
