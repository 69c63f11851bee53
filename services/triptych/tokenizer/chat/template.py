"""Renders a conversation with the checkpoint's chat template, so that all of it reaches the prompt.

Templates silently drop roles, parts and calls that they do not know. So a stand-in, with a marker for each
text, is rendered first, in ever plainer forms, and the first form that shows every marker is used.
"""

import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError, invalid
from triptych.tokenizer.chat import turns as shapes
from triptych.tokenizer.chat.call_parser import OPEN
from triptych.tokenizer.chat.turns import Call, Part, Picture, Turn

COMMON_VARIABLES = ("add_vision_id", "enable_thinking", "reasoning_effort", "thinking")
"""Clients send these to every model. A template that does not read them is not changed by them."""
_MARKER = re.compile(r"marker\d+x")
_UNREAD_PARTS = "'type': 'text'"
_HELLO = (
    [{"role": "user", "content": "Hello"}],
    [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
)

Reshape = Callable[[Sequence[Turn]], Sequence[Turn]]


@dataclass(frozen=True)
class Rendering:
    """What a template is told beside the turns. Its texts are escaped."""

    tools: Sequence[dict[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class _Form:
    reshapes: tuple[Reshape, ...]
    as_parts: Callable[[Turn], bool]
    """Whether a turn without pictures is given as a list of parts, rather than as a string."""

    def reshape(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        for reshape in self.reshapes:
            turns = reshape(turns)
        return turns


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None, image_token: str | None) -> None:
        """`source` replaces the tokenizer's own template."""
        self._tokenizer, self._source, self._image_token = tokenizer, source, image_token
        self.exists = bool(source or tokenizer.chat_template)
        self._words = set(re.findall(r"\w+", str(source or tokenizer.chat_template)))
        self._reserved = {"messages", "self", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._forms = list(_forms(sees=image_token is not None))
        about_tools = self._probe_tools() if self.exists else ""
        self.knows_tools = "marker0x" in about_tools
        self.calls_like_hermes = not self.knows_tools or (
            OPEN in about_tools and '"arguments"' in about_tools
        )

    def takes_variable(self, name: str) -> bool:
        reserved = name in self._reserved or name.endswith(("_token", "_tokens"))
        return name in COMMON_VARIABLES or (name in self._words and not reserved)

    def render(self, turns: Sequence[Turn], rendering: Rendering) -> tuple[str, list[Picture]]:
        """A text for `Vocabulary.encode_rendered`, and the pictures in the order that it shows them."""
        if not self.exists:
            raise invalid("messages", "this checkpoint has no chat template; give one with --chat-template")
        if rendering.tools and not self.knows_tools:
            turns, rendering = (
                shapes.with_tools_described(turns, rendering.tools),
                replace(rendering, tools=()),
            )
        form = self._choose_form(turns, rendering)
        turns = form.reshape(turns)
        try:
            text = self._apply([_as_message(turn, form) for turn in turns], rendering)
        except Exception as error:  # A template may raise anything.
            raise invalid("messages", f"the model's chat template refused them: {error}") from None
        return text, _pictures(turns)

    def _choose_form(self, turns: Sequence[Turn], rendering: Rendering) -> _Form:
        stand_in, markers = _stand_in(turns)
        pictures, problems = len(_pictures(turns)), []
        for form in self._forms:
            try:
                text = self._apply([_as_message(turn, form) for turn in form.reshape(stand_in)], rendering)
            except Exception as error:
                problems.append(f"refused them: {error}")
                continue
            shown = text.count(self._image_token) if self._image_token else 0
            if shown == pictures and _UNREAD_PARTS not in text and markers <= set(_MARKER.findall(text)):
                return form
            problems.append(
                "leaves out some of their pictures" if shown != pictures else "leaves out some text"
            )
        raise invalid("messages", f"the model's chat template {problems[0]}")

    def _apply(self, messages: Sequence[Mapping[str, Any]], rendering: Rendering) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=list(rendering.tools) or None,
            chat_template=self._source,
            add_generation_prompt=rendering.add_generation_prompt,
            continue_final_message=rendering.continue_final_message,
            tokenize=False,
            **rendering.variables,
        )
        return text

    def _probe_tools(self) -> str:
        function = {"name": "marker0x", "description": "", "parameters": {"type": "object", "properties": {}}}
        shown = ""
        for messages in _HELLO:
            try:
                shown += self._apply(messages, Rendering([{"type": "function", "function": function}]))
            except jinja2.TemplateSyntaxError as error:
                raise StartupError(f"the chat template is not valid: line {error.lineno}: {error}") from None
            except Exception:
                continue
        return shown


def template_source(checkpoint: Checkpoint, given: str | None) -> str | None:
    """What replaces the tokenizer's own template: the operator's, or else the processor's."""
    if given is None:
        return checkpoint.read_json("chat_template.json").get("chat_template")
    if "{{" in given or "{%" in given:
        return given
    try:
        data = Path(given).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
        return str(json.loads(text)["chat_template"]) if given.lower().endswith(".json") else text
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartupError(
            f"--chat-template: {given} is neither a template nor a file with one ({error})"
        ) from None


def _forms(sees: bool) -> Iterator[_Form]:
    spellings: list[Callable[[Turn], bool]] = [
        lambda _: False,
        lambda turn: turn.role == "user",
        lambda _: True,
    ]
    tool_shapes: list[tuple[Reshape, ...]] = [(), (shapes.with_calls_as_text,)]
    turn_shapes: list[tuple[Reshape, ...]] = [
        (),
        (shapes.with_texts_merged,),
        (shapes.with_texts_merged, shapes.with_one_system_turn),
        (shapes.alternating,),
    ]
    ladder = [tools + turns for tools, turns in itertools.product(tool_shapes, turn_shapes)]
    for reshapes in (*ladder, (shapes.with_calls_as_text, shapes.as_one_turn)):
        for as_parts in reversed(spellings) if sees else spellings:
            yield _Form(reshapes, as_parts)


def _as_message(turn: Turn, form: _Form) -> dict[str, Any]:
    texts = [part for part in turn.parts if isinstance(part, str)]
    content: Any = "\n".join(texts)
    if len(texts) < len(turn.parts) or form.as_parts(turn):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in turn.parts or ("",)
        ]
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.calls
    ]
    further = {"tool_calls": calls, "tool_call_id": turn.call_id, "name": turn.name}
    return {"role": turn.role, "content": content} | {key: value for key, value in further.items() if value}


def _stand_in(turns: Sequence[Turn]) -> tuple[list[Turn], set[str]]:
    markers: set[str] = set()

    def marker() -> str:
        markers.add(new := f"marker{len(markers)}x")
        return new

    def marked(part: Part) -> Part:
        return marker() if isinstance(part, str) and part.strip() else part

    return [
        replace(
            turn,
            parts=tuple(map(marked, turn.parts)),
            calls=tuple(Call(call.id, marker(), {"key": marker()}) for call in turn.calls),
        )
        for turn in turns
    ], markers


def _pictures(turns: Sequence[Turn]) -> list[Picture]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Picture)]
