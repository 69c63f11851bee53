"""Screens a conversation before any costly work, and finds its pictures and recordings."""

from collections.abc import Mapping, Sequence

from triptych.core.errors import invalid
from triptych.tokenizer.chat.turns import ROLES
from triptych.tokenizer.media.sources import Source
from triptych.v1.content_pb2 import Message

_NAMES = {"image": "pictures", "audio": "recordings"}


def attachments(messages: Sequence[Message], limits: Mapping[str, int], max_parts: int) -> dict[str, Source]:
    """By path. `limits` has the kinds that the model takes, and how many of each a request may have."""
    if not messages:
        raise invalid("messages", "there must be at least one")
    found: dict[str, Source] = {}
    parts = 0
    for turn, message in enumerate(messages):
        if message.role not in ROLES:
            raise invalid(f"messages[{turn}].role", f"{message.role[:40]!r} is not one of {', '.join(ROLES)}")
        if not message.content and message.role not in ("assistant", "tool"):
            raise invalid(f"messages[{turn}].content", "only an assistant's or a tool's turn may have none")
        parts += max(len(message.content), 1) + len(message.tool_calls)
        if parts > max_parts:
            raise invalid("messages", f"they have more parts than the context has tokens ({max_parts})")
        for index, part in enumerate(message.content):
            kind, param = part.WhichOneof("part"), f"messages[{turn}].content[{index}]"
            if kind is None:
                raise invalid(param, "it has no text, picture or recording")
            if kind != "text":
                if kind not in limits:
                    raise invalid(param, f"this model does not take {_NAMES[kind]}")
                found[param] = getattr(part, kind)
    # No model takes both kinds.
    for taken, limit in limits.items():
        if len(found) > limit:
            raise invalid(
                "messages", f"they have {len(found)} {_NAMES[taken]}; --limit-mm-per-prompt allows {limit}"
            )
    return found
