"""A conversation to token ids, and a span for each picture."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.json_text import read_json_object
from triptych.core.limits import MAX_TOOLS
from triptych.core.prompt import MediaSpan
from triptych.core.settings import Settings
from triptych.models.processing import ImageLayout
from triptych.tokenizer.chat.pictures import Pictures
from triptych.tokenizer.chat.template import ChatTemplate, Rendering
from triptych.tokenizer.chat.turns import read_turns
from triptych.tokenizer.job import Media
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import ChatOptions, Message, Tool

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_NO_OPTIONS = ChatOptions()


class Tokenized(NamedTuple):
    token_ids: list[int]
    spans: tuple[MediaSpan, ...] = ()
    media: tuple[Media, ...] = ()


@dataclass(frozen=True)
class Chat:
    vocabulary: Vocabulary
    template: ChatTemplate
    pictures: Pictures | None
    context_length: int
    settings: Settings

    def tokenize(self, messages: Sequence[Message], options: ChatOptions = _NO_OPTIONS) -> Tokenized:
        """For messages that `attachments` has passed."""
        self.screen_length("messages", sum(map(_characters, messages)))
        self.screen_length("tools", sum(len(tool.description) for tool in options.tools))
        overrides = self.pictures.overrides(options.mm_processor_kwargs) if self.pictures else {}
        turns = read_turns(messages, self.vocabulary, self.settings.max_json_depth)
        text, shown = self.template.render(turns, self._rendering(options))
        if not self.pictures or not shown:
            return Tokenized(self.vocabulary.encode_rendered(text))

        first, *after = text.split(self.pictures.token)
        media, layouts = zip(
            *(self.pictures.prepare(each.image, each.param, overrides, len(shown)) for each in shown),
            strict=True,
        )
        text = first + "".join(layout.text + rest for layout, rest in zip(layouts, after, strict=True))
        token_ids = self.vocabulary.encode_rendered(text)
        return Tokenized(token_ids, _spans(token_ids, self.pictures.token_id, media, layouts), media)

    def screen_length(self, param: str, characters: int) -> None:
        """Refuses a text that is plainly too long, before the cost of tokenising it."""
        if (fewest_tokens := characters // self.vocabulary.longest_token) >= self.context_length:
            raise self.too_long(param, f"at least {fewest_tokens}")

    def too_long(self, param: str, tokens: str) -> InvalidRequest:
        return invalid(
            param,
            f"the prompt has {tokens} tokens, and the model's maximum context length is "
            f"{self.context_length} tokens, with the answer",
        )

    def _rendering(self, options: ChatOptions) -> Rendering:
        if options.continue_final_message and options.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot be combined with add_generation_prompt")
        if len(options.tools) > MAX_TOOLS:
            raise invalid("tools", f"there are more than the limit of {MAX_TOOLS}")
        self.screen_length("tools", sum(len(tool.parameters) for tool in options.tools))
        tools = [self._describe(tool, f"tools[{index}]") for index, tool in enumerate(options.tools)]
        opens_turn = options.add_generation_prompt or not options.HasField("add_generation_prompt")
        return Rendering(
            self.vocabulary.escape_all(tools),
            self.vocabulary.escape_all(self._variables(options.chat_template_kwargs)),
            opens_turn and not options.continue_final_message,
            options.continue_final_message,
        )

    def _describe(self, tool: Tool, param: str) -> dict[str, Any]:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise invalid(param, "its name must be 1 to 128 letters, digits or any of _-.:/")
        parameters = read_json_object(tool.parameters, param, self.settings.max_json_depth)
        function = {
            "name": tool.name,
            "description": tool.description,
            "parameters": parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}

    def _variables(self, text: str) -> dict[str, Any]:
        variables = read_json_object(text, "chat_template_kwargs", self.settings.max_json_depth)
        for name in variables:
            if not self.template.takes_variable(name):
                raise invalid(
                    "chat_template_kwargs", f"{name[:40]!r} is not a variable that a request may set here"
                )
        return variables


def _characters(message: Message) -> int:
    calls = sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
    return (
        sum(len(part.text) for part in message.content)
        + calls
        + len(message.name)
        + len(message.tool_call_id)
    )


def _spans(
    token_ids: list[int], image_token: int, media: Sequence[Media], layouts: Sequence[ImageLayout]
) -> tuple[MediaSpan, ...]:
    """Typed image tokens have become text, so every one here was written by a layout."""
    positions = [position for position, token in enumerate(token_ids) if token == image_token]
    spans, used = [], 0
    for item, layout in zip(media, layouts, strict=True):
        start, end = positions[used], positions[used + layout.rows - 1] + 1
        mask = bytes(token == image_token for token in token_ids[start:end])
        spans.append(
            MediaSpan(
                item.key, start, end - start, is_embed=b"" if all(mask) else mask, grid_width=layout.columns
            )
        )
        used += layout.rows
    return tuple(spans)
