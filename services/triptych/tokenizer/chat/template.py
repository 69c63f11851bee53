"""Renders a conversation with the checkpoint's chat template, so that all of it reaches the prompt.

Templates silently drop roles, parts and tool calls that they do not know. So a probe conversation, with a
marker in place of each text, is rendered first, in ever plainer formats. The real conversation is then
rendered in the first format whose output has every marker and every media placeholder.
"""

import functools
import inspect
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError, invalid
from triptych.core.prompt import Modality
from triptych.tokenizer.chat.conversation import (
    MODALITY_NOUNS,
    ROLES,
    SCORE_ROLES,
    ChatMessage,
    Conversation,
    MediaPart,
    Part,
    ToolCall,
    alternate_roles,
    describe_tools_in_system_message,
    flatten_to_user_message,
    inline_tool_calls,
    inline_tool_results,
    media_parts,
    merge_system_messages,
    merge_text_parts,
    shorten_tool_call_ids,
)
from triptych.tokenizer.parsers.tool_formats import (
    GEMMA,
    HERMES,
    LLAMA_JSON,
    MISTRAL,
    MISTRAL_LIST,
    PYTHONIC,
    QWEN_XML,
    ToolCallFormat,
)
from triptych.tokenizer.parsers.tool_parser import ToolCallRules, make_tool_parser

_COMMON_KWARGS = ("add_vision_id", "enable_thinking", "reasoning_effort", "thinking")
"""Template variables that clients send to every model. They are accepted even if unused."""
_MARKER = re.compile(r"marker\d+x")
_PROBE_TOOL_NAME = "marker0x"
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_TOOL_NAME,
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_PROBE_ARGUMENTS = {"key": "value"}
_PRINTED_PART_LIST = "'type': 'text'"
"""What appears in the output when a template expects a string and prints a list of parts instead."""

Rewrite = Callable[[Conversation], Conversation]


@dataclass(frozen=True)
class TemplateOptions:
    """The arguments of `apply_chat_template` besides the messages, with the user's texts escaped."""

    tools: Sequence[dict[str, Any]] = ()
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class _MessageFormat:
    """One way to present a conversation to a template."""

    rewrites: tuple[Rewrite, ...]
    list_content_roles: Collection[str]
    """The roles whose text-only content is given as a list of parts, rather than as a string."""
    has_thinking_parts: bool
    """Whether reasoning is given as a part of the content, as Mistral's templates take it."""

    def rewrite(self, conversation: Conversation) -> Conversation:
        for rewrite in self.rewrites:
            conversation = rewrite(conversation)
        return conversation

    def to_dict(self, message: ChatMessage) -> dict[str, Any]:
        """Returns a message in the form that `apply_chat_template` takes."""
        result: dict[str, Any] = {"role": message.role}
        texts = [part for part in message.parts if isinstance(part, str)]
        has_media = len(texts) < len(message.parts)
        if has_media or message.role in self.list_content_roles:
            result["content"] = [_part_to_dict(part) for part in message.parts or ("",)]
        else:
            result["content"] = "\n".join(texts)
        if message.tool_calls:
            result["tool_calls"] = [_tool_call_to_dict(call) for call in message.tool_calls]
        if message.tool_call_id:
            result["tool_call_id"] = message.tool_call_id
        if message.name:
            result["name"] = message.name
        if message.reasoning and self.has_thinking_parts:
            thinking = {"type": "thinking", "thinking": message.reasoning}
            result["content"] = [thinking, *map(_part_to_dict, message.parts)]
        elif message.reasoning:
            # Templates read it under either name.
            result["reasoning"] = message.reasoning
            result["reasoning_content"] = message.reasoning
        return result


class ChatTemplate:
    """A model's chat template, with what probing has shown it to support.

    `source` replaces the tokenizer's own template. `placeholder_tokens` has the token that the template
    writes for an attachment of each modality. The template of a model that `only_transcribes` may leave
    out text, provided that the conversation has audio.
    """

    def __init__(
        self,
        tokenizer: Any,
        source: str | None,
        placeholder_tokens: Mapping[Modality, str],
        only_transcribes: bool = False,
    ) -> None:
        self._only_transcribes = only_transcribes
        self._tokenizer = tokenizer
        self._source = source
        self._placeholder_tokens = placeholder_tokens
        self._text = str(source or tokenizer.chat_template)
        self._identifiers = set(re.findall(r"\w+", self._text))
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_names = {"messages", "self", *parameters}
        self.exists = bool(source or tokenizer.chat_template)
        """Whether the model has a chat template at all."""

        tools_prompt = self._render_probe_tool() if self.exists else ""
        self._supports_tools = _PROBE_TOOL_NAME in tools_prompt
        self.tool_call_format = self._find_tool_call_format(tools_prompt)
        """The format in which the prompt asks for tool calls, or None if it is not one that we parse."""
        self._formats = _message_formats(
            self.tool_call_format or HERMES,
            prefer_lists=bool(placeholder_tokens),
            has_thinking_parts=self._takes_thinking_parts(),
        )

    def writes_placeholder(self, modality: Modality) -> bool:
        """Returns whether the template writes the placeholder of an attachment of this modality."""
        return self._placeholder_tokens[modality] in self._render_probe_attachment(modality)

    @functools.cached_property
    def keeps_images_in_place(self) -> bool:
        """Whether an image stays after the text that precedes it. Some templates put all images first."""
        text = self._render_probe_attachment("image")
        return text.find(_PROBE_TOOL_NAME) < text.find(self._placeholder_tokens["image"])

    def _render_probe_attachment(self, modality: Modality) -> str:
        content = [{"type": "text", "text": _PROBE_TOOL_NAME}, {"type": modality}]
        return self._render_probe([{"role": "user", "content": content}], TemplateOptions())

    def _render_probe_answer(self, answer: Mapping[str, Any], tools: Sequence[dict[str, Any]] = ()) -> str:
        """Renders a greeting and an assistant's message with these fields."""
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", **answer}]
        return self._render_probe(messages, TemplateOptions(tools=tools, add_generation_prompt=False))

    def _render_probe(self, messages: Sequence[Mapping[str, Any]], options: TemplateOptions) -> str:
        try:
            return self._apply(messages, options)
        except Exception:  # A template may raise anything.
            return ""

    def _takes_thinking_parts(self) -> bool:
        content = [{"type": "thinking", "thinking": _PROBE_TOOL_NAME}, {"type": "text", "text": "Hello"}]
        return f"[THINK]{_PROBE_TOOL_NAME}" in self._render_probe_answer({"content": content})

    def mentions(self, text: str) -> bool:
        """Returns whether the template's source holds `text`."""
        return text in self._text

    def accepts_kwarg(self, name: str) -> bool:
        """Returns whether a request may set the template variable `name` through `chat_template_kwargs`."""
        if name in _COMMON_KWARGS:
            return True
        is_reserved = name in self._reserved_names or name.endswith(("_token", "_tokens"))
        return name in self._identifiers and not is_reserved

    def render(self, conversation: Conversation, options: TemplateOptions) -> tuple[str, list[MediaPart]]:
        """Returns the prompt text, for `Vocabulary.encode_rendered`, and the attachments in order."""
        if not self.exists:
            raise invalid("messages", "this checkpoint has no chat template; give one with --chat-template")
        if options.tools and not self._supports_tools:
            conversation = describe_tools_in_system_message(conversation, options.tools)
            options = replace(options, tools=())
        if self.mentions(MISTRAL.start):
            conversation = shorten_tool_call_ids(conversation)
        message_format = self._choose_format(conversation, options)
        conversation = message_format.rewrite(conversation)
        try:
            text = self._apply(list(map(message_format.to_dict, conversation)), options)
        except Exception as error:  # A template may raise anything.
            raise invalid("messages", f"the model's chat template refused them: {error}") from None
        return text, media_parts(conversation)

    def _find_tool_call_format(self, tools_prompt: str) -> ToolCallFormat | None:
        if not self._supports_tools:
            # `render` then describes the tools itself.
            return HERMES
        if QWEN_XML.start in tools_prompt and "<function=" in tools_prompt:
            return QWEN_XML
        if HERMES.start in tools_prompt and '"arguments"' in tools_prompt:
            return HERMES
        # The other formats' prompts may show no example of a call.
        if self.mentions(GEMMA.start):
            return GEMMA
        if self.mentions(MISTRAL.start):
            return MISTRAL if self.mentions("[ARGS]") else MISTRAL_LIST
        call = _tool_call_to_dict(ToolCall("0", _PROBE_TOOL_NAME, _PROBE_ARGUMENTS))
        answer = self._render_probe_answer({"content": "", "tool_calls": [call]}, [_PROBE_TOOL])
        candidates = (HERMES, QWEN_XML, LLAMA_JSON, PYTHONIC)
        return next((each for each in candidates if _reads_probe_call(each, answer)), None)

    def _choose_format(self, conversation: Conversation, options: TemplateOptions) -> _MessageFormat:
        """Returns the first format in which the template renders all of the conversation."""
        probe, markers = _make_probe(conversation)
        # Counted by token, since two modalities may have the same placeholder.
        num_placeholders = Counter(self._placeholder_tokens[part.modality] for part in media_parts(probe))
        if self._only_transcribes and num_placeholders:
            markers = set()
        problems = []
        for message_format in self._formats:
            try:
                messages = list(map(message_format.to_dict, message_format.rewrite(probe)))
                text = self._apply(messages, options)
            except Exception as error:
                problems.append(f"refused them: {error}")
                continue
            omission = self._find_omission(text, markers, num_placeholders)
            if not omission:
                return message_format
            problems.append(omission)
        if self._only_transcribes and not num_placeholders:
            raise invalid("messages", "this model transcribes speech, so they need a recording")
        raise invalid("messages", f"the model's chat template {problems[0]}")

    def _find_omission(self, text: str, markers: set[str], num_placeholders: Counter[str]) -> str | None:
        """Says what a rendered probe lacks, or returns None if it is complete."""
        for modality, token in self._placeholder_tokens.items():
            if text.count(token) != num_placeholders[token]:
                return f"leaves out some of their {MODALITY_NOUNS[modality]}"
        if _PRINTED_PART_LIST in text or not markers.issubset(_MARKER.findall(text)):
            return "leaves out some text"
        return None

    def _apply(self, messages: Sequence[Mapping[str, Any]], options: TemplateOptions) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=list(options.tools) or None,
            chat_template=self._source,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            tokenize=False,
            **options.template_kwargs,
        )
        return text

    def _render_probe_tool(self) -> str:
        """Renders a greeting with one tool, as a string and as a list of parts, and joins the outputs."""
        options = TemplateOptions(tools=[_PROBE_TOOL])
        text = ""
        for content in ("Hello", [{"type": "text", "text": "Hello"}]):
            try:
                text += self._apply([{"role": "user", "content": content}], options)
            except jinja2.TemplateSyntaxError as error:
                raise StartupError(f"the chat template is not valid: line {error.lineno}: {error}") from None
            except Exception:
                continue
        return text


def load_template_source(checkpoint: Checkpoint, flag_value: str | None) -> str | None:
    """Returns the template that replaces the tokenizer's own: that of --chat-template, or the processor's."""
    if flag_value is None:
        checkpoint.require_cached("chat_template.jinja")
        return checkpoint.read_json("chat_template.json").get("chat_template")
    if "{{" in flag_value or "{%" in flag_value:
        return flag_value
    try:
        data = Path(flag_value).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
        if flag_value.lower().endswith(".json"):
            return str(json.loads(text)["chat_template"])
        return text
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartupError(
            f"--chat-template: {flag_value} is neither a template nor a file with one ({error})"
        ) from None


def _reads_probe_call(call_format: ToolCallFormat, text: str) -> bool:
    """Returns whether a format's parser finds the probe's call in a rendered conversation."""
    parser = make_tool_parser(ToolCallRules(call_format, parameters={_PROBE_TOOL_NAME: {}}))
    _, deltas = parser.push(text, is_last=True)
    return "".join(delta.arguments for delta in deltas).endswith(json.dumps(_PROBE_ARGUMENTS))


def _message_formats(
    call_format: ToolCallFormat, prefer_lists: bool, has_thinking_parts: bool
) -> list[_MessageFormat]:
    """Returns the formats to try, from the conversation as it was sent down to a single user message."""
    inline_calls = functools.partial(inline_tool_calls, syntax=call_format.json_syntax)
    tool_rewrites: list[tuple[Rewrite, ...]] = [(), (inline_calls, inline_tool_results)]
    if not call_format.end:
        # Llama's templates know tool results, but refuse several calls and drop the text beside one.
        tool_rewrites.insert(1, (inline_calls,))
    message_rewrites: list[tuple[Rewrite, ...]] = [
        (),
        (merge_text_parts,),
        (merge_text_parts, merge_system_messages),
        (alternate_roles,),
    ]
    all_rewrites = [first + second for first, second in itertools.product(tool_rewrites, message_rewrites)]
    all_rewrites.append((inline_calls, inline_tool_results, flatten_to_user_message))
    role_sets: list[set[str]] = [set(), {"user"}, {*ROLES.values(), *SCORE_ROLES}]
    if prefer_lists:
        role_sets.reverse()
    return [
        _MessageFormat(rewrites, roles, has_thinking_parts)
        for rewrites, roles in itertools.product(all_rewrites, role_sets)
    ]


def _make_probe(conversation: Conversation) -> tuple[Conversation, set[str]]:
    """Returns the conversation with a unique marker in place of each text, and the set of those markers."""
    markers: set[str] = set()

    def new_marker() -> str:
        marker = f"marker{len(markers)}x"
        markers.add(marker)
        return marker

    probe = []
    for message in conversation:
        parts = [new_marker() if isinstance(part, str) and part.strip() else part for part in message.parts]
        tool_calls = []
        for call in message.tool_calls:
            arguments = new_marker() if isinstance(call.arguments, str) else {"key": new_marker()}
            tool_calls.append(ToolCall(id=call.id, name=new_marker(), arguments=arguments))
        # Reasoning gets no marker, since templates leave out that of earlier turns on purpose.
        reasoning = "reasoning" if message.reasoning else ""
        probe.append(replace(message, parts=tuple(parts), tool_calls=tuple(tool_calls), reasoning=reasoning))
    return probe, markers


def _part_to_dict(part: Part) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": part.modality}


def _tool_call_to_dict(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
