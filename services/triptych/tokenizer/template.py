"""Renders a conversation with the checkpoint's chat template."""

from collections.abc import Sequence
from typing import Any

from triptych.core.errors import invalid
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import Message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None, vocabulary: Vocabulary, takes_parts: bool) -> None:
        """`source` replaces the tokenizer's own template. Text-only templates take a string, not parts."""
        self._tokenizer, self._source = tokenizer, source
        self._vocabulary, self._takes_parts = vocabulary, takes_parts

    def render(self, messages: Sequence[Message]) -> str:
        """The result is for `Vocabulary.encode_rendered`."""
        if not (self._source or self._tokenizer.chat_template):
            raise invalid("messages", "this checkpoint has no chat template")
        turns = [self._turn(message, index) for index, message in enumerate(messages)]
        try:
            text: str = self._tokenizer.apply_chat_template(
                turns, chat_template=self._source, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template may raise anything.
            raise invalid("messages", f"the model's chat template refused them: {error}") from None
        return text

    def _turn(self, message: Message, index: int) -> dict[str, Any]:
        if message.role not in _ROLES:
            raise invalid(
                f"messages[{index}].role", f"{message.role[:40]!r} is not one of {', '.join(_ROLES)}"
            )
        escape = self._vocabulary.escape
        if not self._takes_parts:
            return {
                "role": _ROLES[message.role],
                "content": escape("\n".join(part.text for part in message.content)),
            }
        parts = [
            {"type": "image"} if part.HasField("image") else {"type": "text", "text": escape(part.text)}
            for part in message.content
        ]
        return {"role": _ROLES[message.role], "content": parts or [{"type": "text", "text": ""}]}
