"""Tokens to text as they come: whole characters only, and nothing after a stop string."""

from collections.abc import Callable, Sequence

from triptych.tokenizer.vocabulary import Vocabulary

_MAX_HELD_TOKENS = 8
"""A character has at most four bytes; what is still broken after this many tokens will stay so."""


class Detokenizer:
    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        ends: Sequence[str] = (),
        *,
        keeps_stop: bool = False,
        hides: Callable[[int], bool] | None = None,
        after: Sequence[int] = (),
    ) -> None:
        """`hides` picks the tokens to leave out, by default the controls. The text continues `after`.

        `ends` are stops that hold even where others may not.
        """
        self.stopped = False
        self.decoded = 0
        """Characters so far, those held back too."""
        self.hides = hides or vocabulary.is_control
        self._vocabulary, self._stops, self._keeps_stop = vocabulary, (*stops, *ends), keeps_stop
        self._ends = ends
        # How a token is spelled can depend on the one before, so the last given out are decoded again.
        self._context = list(after[-4:])
        self._given = len(self._decode(self._context).rstrip("\ufffd"))
        self._held_tokens: list[int] = []
        self._held_text = ""

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that is now certain. After a stop string, `stopped` is set."""
        if self.hides(token):
            return ""
        self._held_tokens.append(token)
        text = self._undelivered()
        if text.endswith("\ufffd"):
            # The characters before the broken one are certain, and may complete a stop string.
            text = text[:-1] if len(self._held_tokens) > _MAX_HELD_TOKENS else text.rstrip("\ufffd")
            self._given += len(text)
        else:
            self._context, self._held_tokens = self._held_tokens, []
            self._given = len(self._decode(self._context))
        return self._screen(text, may_stop)

    def flush(self) -> str:
        """The rest, once no more tokens will come."""
        if self.stopped:
            return ""
        text = self._screen(self._undelivered(), True)
        return text if self.stopped else text + self._held_text

    def _undelivered(self) -> str:
        return self._decode(self._context + self._held_tokens)[self._given :]

    def _decode(self, token_ids: list[int]) -> str:
        return self._vocabulary.decode(token_ids, controls=True)

    def _screen(self, text: str, may_stop: bool) -> str:
        self.decoded += len(text)
        if not self._stops:
            return text
        text = self._held_text + text
        stops = self._stops if may_stop else self._ends
        if found := [(text.find(stop), len(stop)) for stop in stops if stop in text]:
            self.stopped = True
            start, length = min(found)
            return text[: start + length if self._keeps_stop else start]
        certain = next((start for start in range(len(text)) if self._may_begin_stop(text[start:])), len(text))
        self._held_text = text[certain:]
        return text[:certain]

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
