"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from triptych.tokenizer.vocabulary import Vocabulary

_MAX_HELD_TOKENS = 8
"""A character has at most four bytes; what is still broken after this many tokens will stay so."""


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self._vocabulary, self._stops = vocabulary, stops
        # How a token is spelled can depend on the one before, so the last given out are decoded again.
        self._context: list[int] = []
        self._given = 0
        self._held_tokens: list[int] = []
        self._held_text = ""

    def push(self, token: int) -> str:
        """The text that is now certain. After a stop string, `stopped` is set."""
        if self._vocabulary.is_control(token):
            return ""
        self._held_tokens.append(token)
        text = self._undelivered()
        if text.endswith("\ufffd"):
            # The characters before the broken one are certain, and may complete a stop string.
            text = text[:-1] if len(self._held_tokens) > _MAX_HELD_TOKENS else text.rstrip("\ufffd")
            self._given += len(text)
        else:
            self._context, self._held_tokens = self._held_tokens, []
            self._given = len(self._vocabulary.decode(self._context))
        return self._screen(text)

    def flush(self) -> str:
        """The rest, once no more tokens will come."""
        if self.stopped:
            return ""
        text = self._screen(self._undelivered())
        return text if self.stopped else text + self._held_text

    def _undelivered(self) -> str:
        return self._vocabulary.decode(self._context + self._held_tokens)[self._given :]

    def _screen(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held_text + text
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        doubtful = (
            start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        certain = next(doubtful, len(text))
        self._held_text = text[certain:]
        return text[:certain]
