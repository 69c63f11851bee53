"""Builds a conversation's prompt: its token ids, and a span for each item of each attachment."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from triptych.core.errors import invalid, prompt_too_long
from triptych.core.json_text import read_json_object
from triptych.core.limits import MIN_PROMPT_TOKEN_LIMIT
from triptych.core.prompt import MediaSpan, Modality, Prompt
from triptych.models.processing import MediaItem, MediaLayout
from triptych.tokenizer.chat.attachment_expander import AttachmentExpander
from triptych.tokenizer.chat.conversation import Conversation, parse_messages
from triptych.tokenizer.chat.multimodal import MultiModalProcessor
from triptych.tokenizer.chat.template import ChatTemplate, TemplateOptions
from triptych.tokenizer.media.request_media import RequestMedia
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import ChatOptions, Message, Tool

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_MIN_PAGE_HEADING_TOKENS = 4


@dataclass(frozen=True)
class PromptBuilder:
    """Renders and tokenizes conversations for one model."""

    vocabulary: Vocabulary
    template: ChatTemplate
    mm_processor: MultiModalProcessor
    context_length: int
    max_json_depth: int
    default_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    bos_token: str = ""
    """A token that begins every prompt, and is added where the template has not written it."""
    allows_overflow: bool = False
    """Whether texts may be longer than the context, because the prompt will be truncated."""

    def build(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        media: RequestMedia | None = None,
        paths: Sequence[str] = (),
    ) -> tuple[Prompt, tuple[MediaItem, ...]]:
        """Returns the prompt of validated messages whose URLs have been fetched, and each span's item.

        A caller that gives `media` has opened it, and checks it afterwards, so no pixels are made here.
        `paths` are the messages' places in the request, if not in its `messages`.
        """
        self.check_num_chars("messages", sum(map(_count_chars, messages)))
        self.check_num_chars("tools", sum(len(tool.description) for tool in options.tools))
        overrides = self.mm_processor.parse_overrides(options.mm_processor_kwargs)
        video_options = self.mm_processor.parse_video_options(options)
        conversation = parse_messages(messages, self.vocabulary, self.max_json_depth, paths)
        template_options = self._template_options(options)
        owns_media = media is None
        request_media = media or self.new_request_media()

        def render(expanded: Conversation) -> tuple[Prompt, tuple[MediaItem, ...]]:
            text, parts = self.template.render(expanded, template_options)
            if not text.startswith(self.bos_token):
                text = self.bos_token + text
            layouts = self.mm_processor.layouts(parts, overrides, request_media)
            return self.tokenize(text, [part.modality for part in parts], layouts)

        expander = AttachmentExpander(
            conversation,
            request_media,
            mm_processor=self.mm_processor,
            template=self.template,
            vocabulary=self.vocabulary,
            overrides=overrides,
            video_options=video_options,
            context_length=self.context_length,
        )
        result = expander.fit(render)
        while owns_media and request_media.check_blocking():
            result = expander.fit(render)
        return result

    def new_request_media(self) -> RequestMedia:
        """Returns an empty set of attachments for one request."""
        return self.mm_processor.new_request_media(self._count_page_tokens, self.context_length)

    def _count_page_tokens(self, text: str) -> int:
        """Returns the least tokens that a page with this text takes, or the context's if those are more."""
        if self.vocabulary.has_more_tokens(text, self.context_length):
            return self.context_length
        return self.vocabulary.count_tokens(text) + _MIN_PAGE_HEADING_TOKENS

    def tokenize(
        self, text: str, modalities: Sequence[Modality], layouts: Sequence[MediaLayout]
    ) -> tuple[Prompt, tuple[MediaItem, ...]]:
        """Returns the prompt and items of a rendered text, given each attachment's modality and layout."""
        items: tuple[MediaItem, ...] = ()
        if layouts:
            text, items = self._expand_placeholders(text, modalities, layouts)
        token_ids = self.vocabulary.encode_rendered(text)
        return Prompt(tuple(token_ids), self._find_spans(token_ids, items)), items

    def check_num_tokens(self, param: str, num_tokens: int) -> None:
        """Refuses a prompt that leaves no room in the context for an output token."""
        if num_tokens >= self._token_limit:
            raise prompt_too_long(param, str(num_tokens), self.context_length)

    def check_num_chars(self, param: str, num_chars: int) -> None:
        """Refuses a text that cannot fit the context however it is tokenized, before the cost of trying."""
        min_tokens = num_chars // self.vocabulary.max_token_length
        if min_tokens >= self._token_limit:
            raise prompt_too_long(param, f"at least {min_tokens}", self.context_length)

    @property
    def _token_limit(self) -> int:
        if self.allows_overflow:
            return max(2 * self.context_length, MIN_PROMPT_TOKEN_LIMIT)
        return self.context_length

    def _expand_placeholders(
        self, text: str, modalities: Sequence[Modality], layouts: Sequence[MediaLayout]
    ) -> tuple[str, tuple[MediaItem, ...]]:
        """Replaces each placeholder with its layout's text. Also returns the items in prompt order."""
        # A template may group attachments by modality, so only those of one placeholder keep their order.
        layouts_by_placeholder: defaultdict[str, deque[MediaLayout]] = defaultdict(deque)
        for modality, layout in zip(modalities, layouts, strict=True):
            layouts_by_placeholder[self.mm_processor.placeholder_tokens[modality]].append(layout)
        items: list[MediaItem] = []

        def expand(placeholder: re.Match[str]) -> str:
            layout = layouts_by_placeholder[placeholder[0]].popleft()
            items.extend(layout.items)
            return layout.text

        text = re.sub("|".join(map(re.escape, layouts_by_placeholder)), expand, text)
        return text, tuple(items)

    def _find_spans(self, token_ids: list[int], items: Sequence[MediaItem]) -> tuple[MediaSpan, ...]:
        """Gives each item, in order, the next `num_tokens` positions that hold its modality's embed token.

        Embed tokens that the user typed have been encoded as text, so each one here comes from a layout.
        """
        spans = []
        search_from = 0
        for item in items:
            embed_token_id = self.vocabulary.token_id(
                self.mm_processor.embed_token_by_modality[item.modality]
            )
            positions = list(islice(_positions_of(embed_token_id, token_ids, search_from), item.num_tokens))
            start = positions[0]
            end = positions[item.num_tokens - 1] + 1
            is_embed = b""
            if end - start > item.num_tokens:
                # The layout has other tokens, such as labels of crops, among its embed tokens.
                is_embed = bytes(token_id == embed_token_id for token_id in token_ids[start:end])
            spans.append(item.to_span(start, is_embed))
            search_from = end
        return tuple(spans)

    def _template_options(self, options: ChatOptions) -> TemplateOptions:
        """Validates and escapes a request's chat options."""
        if options.continue_final_message and options.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot be combined with add_generation_prompt")
        self.check_num_chars("tools", sum(len(tool.parameters) for tool in options.tools))
        tools = [self._tool_to_dict(tool, f"tools[{index}]") for index, tool in enumerate(options.tools)]
        template_kwargs = self._parse_template_kwargs(options.chat_template_kwargs)
        add_generation_prompt = options.add_generation_prompt or not options.HasField("add_generation_prompt")
        return TemplateOptions(
            tools=self.vocabulary.escape_json(tools),
            template_kwargs=self.vocabulary.escape_json(template_kwargs),
            add_generation_prompt=add_generation_prompt and not options.continue_final_message,
            continue_final_message=options.continue_final_message,
        )

    def _tool_to_dict(self, tool: Tool, param: str) -> dict[str, Any]:
        """Validates a tool, and returns it in the form that `apply_chat_template` takes."""
        if not _TOOL_NAME.fullmatch(tool.name):
            raise invalid(param, "its name must be 1 to 128 letters, digits or any of _-.:/")
        parameters = read_json_object(tool.parameters, param, self.max_json_depth)
        function = {
            "name": tool.name,
            "description": tool.description,
            "parameters": parameters or {"type": "object", "properties": {}},
        }
        return {"type": "function", "function": function}

    def _parse_template_kwargs(self, text: str) -> dict[str, Any]:
        param = "chat_template_kwargs"
        template_kwargs = read_json_object(text, param, self.max_json_depth)
        for name in template_kwargs:
            if not self.template.accepts_kwarg(name):
                raise invalid(param, f"{name[:40]!r} is not a variable that a request may set here")
        return {**self.default_template_kwargs, **template_kwargs}


def _count_chars(message: Message) -> int:
    """Returns the number of characters in all of a message's texts."""
    num_chars = len(message.name) + len(message.tool_call_id) + len(message.reasoning)
    num_chars += sum(len(part.text) for part in message.content)
    num_chars += sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
    return num_chars


def _positions_of(token_id: int | None, token_ids: list[int], start: int) -> Iterator[int]:
    """Yields the positions, from `start` on, at which `token_ids` holds `token_id`."""
    for position in range(start, len(token_ids)):
        if token_ids[position] == token_id:
            yield position
