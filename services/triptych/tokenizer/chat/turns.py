"""A conversation with every text escaped, and the ways to reshape it for a template that knows less."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from triptych.core.errors import invalid
from triptych.core.json_text import read_json_object
from triptych.tokenizer.chat.call_parser import CLOSE, OPEN
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import Image, Message

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


@dataclass(frozen=True)
class Picture:
    param: str
    image: Image


Part = str | Picture


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[Part, ...]
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    name: str = ""


def read_turns(messages: Sequence[Message], vocabulary: Vocabulary, max_json_depth: int) -> list[Turn]:
    turns, escape = [], vocabulary.escape
    for number, message in enumerate(messages):
        path = f"messages[{number}]"
        if message.tool_calls and message.role != "assistant":
            raise invalid(f"{path}.tool_calls", "only an assistant's turn may have them")
        parts = (
            Picture(f"{path}.content[{index}]", part.image) if part.HasField("image") else escape(part.text)
            for index, part in enumerate(message.content)
        )
        calls = []
        for index, call in enumerate(message.tool_calls):
            arguments = read_json_object(call.arguments, f"{path}.tool_calls[{index}]", max_json_depth)
            calls.append(Call(escape(call.id), escape(call.name), vocabulary.escape_all(arguments)))
        turns.append(
            Turn(
                ROLES[message.role],
                tuple(parts),
                tuple(calls),
                escape(message.tool_call_id),
                escape(message.name),
            )
        )
    return turns


def with_tools_described(turns: Sequence[Turn], tools: Sequence[dict[str, Any]]) -> list[Turn]:
    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "To call one, write:",
        _spell_call(Call("", "its name", {"an argument": "its value"})),
    ]
    description = Turn("system", ("\n".join(lines),))
    if turns[0].role == "system":
        return [_joined([turns[0], description]), *turns[1:]]
    return [description, *turns]


def with_calls_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Calls become part of what the assistant said, and their results part of what the user did."""
    reshaped = []
    for are_results, run in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:
            wrapped = [
                Turn("user", _merged(("<tool_response>\n", *turn.parts, "\n</tool_response>")))
                for turn in run
            ]
            reshaped.append(_joined(wrapped, "\n"))
            continue
        for turn in run:
            said = [turn, *(Turn(turn.role, (_spell_call(call),)) for call in turn.calls)]
            reshaped.append(replace(_joined(said, "\n"), calls=()) if turn.calls else turn)
    return reshaped


def with_one_system_turn(turns: Sequence[Turn]) -> list[Turn]:
    system = [turn for turn in turns if turn.role == "system"]
    return [_joined(system), *(turn for turn in turns if turn.role != "system")] if system else list(turns)


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """Instructions become the user's, and a speaker's adjacent turns one."""
    spoken = (replace(turn, role="user") if turn.role == "system" else turn for turn in turns)
    runs = ((role, list(run)) for role, run in itertools.groupby(spoken, lambda turn: turn.role))
    return [turn for role, run in runs for turn in (run if role == "tool" else [_joined(run)])]


def as_one_turn(turns: Sequence[Turn]) -> list[Turn]:
    labelled = [Turn("user", _merged((f"{turn.role.capitalize()}: ", *turn.parts))) for turn in turns]
    return [_joined(labelled)]


def _spell_call(call: Call) -> str:
    return (
        f"{OPEN}\n{json.dumps({'name': call.name, 'arguments': call.arguments}, ensure_ascii=False)}\n{CLOSE}"
    )


def _joined(turns: Sequence[Turn], separator: str = "\n\n") -> Turn:
    parts = [part for turn in turns if any(turn.parts) for part in (separator, *_merged(turn.parts, "\n"))]
    return replace(
        turns[0], parts=_merged(parts[1:]), calls=tuple(call for turn in turns for call in turn.calls)
    )


def _merged(parts: Sequence[Part], separator: str = "") -> tuple[Part, ...]:
    """Adjacent texts as one."""
    merged: list[Part] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        items = list(run)
        merged += [separator.join(map(str, items))] if is_text else items
    return tuple(merged)


def with_texts_merged(turns: Sequence[Turn]) -> list[Turn]:
    return [replace(turn, parts=_merged(turn.parts, "\n")) for turn in turns]
