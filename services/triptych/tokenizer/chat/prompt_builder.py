"""Builds a conversation's prompt: its token ids, and a span for each item of each attachment."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, cast

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.errors import InvalidRequest, StartupError, invalid
from triptych.core.json_text import read_json_object
from triptych.core.prompt import MediaSpan, Modality, Prompt
from triptych.core.settings import Settings
from triptych.models.processing import (
    AudioProcessor,
    MediaItem,
    MediaLayout,
    MediaProcessor,
    ProcessorOptions,
)
from triptych.tokenizer.chat.conversation import MediaPart, parse_messages
from triptych.tokenizer.chat.template import ChatTemplate, TemplateOptions
from triptych.tokenizer.media.audio_files import AudioFile, RequestAudio
from triptych.tokenizer.media.images import ImageFile, RequestImages
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import IMAGE_DETAIL_LOW, ChatOptions, Image, ImageDetail, Message, Tool

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass
class RequestMedia:
    """The opened attachments of one request. A modality that the model does not take is None."""

    images: RequestImages | None = None
    audio: RequestAudio | None = None


class MultiModalProcessor:
    """Hands each attachment to the family's processor for its modality. A text-only model has none."""

    def __init__(
        self, processors: Mapping[Modality, MediaProcessor[Any]], revision: str, settings: Settings
    ) -> None:
        self._processors = processors
        self._settings = settings
        self.placeholder_tokens: dict[Modality, str] = {}
        self.embed_token_by_modality: dict[Modality, str] = {}
        self._keys: dict[Modality, MediaKeys] = {}
        for modality, processor in processors.items():
            self.placeholder_tokens[modality] = processor.placeholder_token
            self.embed_token_by_modality[modality] = processor.embed_token
            self._keys[modality] = MediaKeys(revision, settings.requested_dtype, processor.settings)
        try:
            self._split_overrides(settings.mm_processor_kwargs)
        except ValueError as error:
            raise StartupError(f"--mm-processor-kwargs: {error}") from None

    def parse_overrides(self, mm_processor_kwargs: str) -> dict[Modality, ProcessorOptions]:
        """Lays a request's JSON `mm_processor_kwargs` over the server's, and returns them by modality."""
        if not self._processors:
            return {}
        param = "mm_processor_kwargs"
        requested = read_json_object(mm_processor_kwargs, param, self._settings.max_json_depth)
        try:
            return self._split_overrides({**self._settings.mm_processor_kwargs, **requested})
        except ValueError as error:
            raise invalid(param, str(error)) from None

    def new_request_media(self) -> RequestMedia:
        """Returns an empty set of attachments for one request."""
        media = RequestMedia()
        if "image" in self._processors:
            media.images = RequestImages(self._keys["image"], self._settings)
        if "audio" in self._processors:
            processor = cast(AudioProcessor, self._processors["audio"])
            media.audio = RequestAudio(self._keys["audio"], processor, self._settings)
        return media

    def layouts(
        self,
        parts: Sequence[MediaPart],
        overrides: Mapping[Modality, ProcessorOptions],
        media: RequestMedia | None = None,
    ) -> list[MediaLayout]:
        """Returns the layout of each of a prompt's attachments. Refuses any that cannot be decoded.

        A caller that gives `media` has measured its audio, and checks its images afterwards, so nothing is
        decoded here.
        """
        checks_images = media is None
        media = media or self.new_request_media()
        files: dict[str, ImageFile | AudioFile] = {}
        if media.images:
            images = media.images.open(
                {part.param: part.source for part in parts if part.modality == "image"}
            )
            files.update(images)
            if checks_images:
                for image in images.values():
                    image.check()
        if media.audio:
            for part in parts:
                if part.modality == "audio":
                    files[part.param] = media.audio.open(part.source, part.param)

        num_attachments = Counter(part.modality for part in parts)
        layouts = []
        for part in parts:
            raise_if_cancelled()
            processor = self._processors[part.modality]
            options = processor.resolve_options(
                overrides[part.modality],
                low_detail=_is_low_detail(part),
                num_attachments=num_attachments[part.modality],
            )
            file = files[part.param]
            layout = processor.layout(file, options)
            if not all(item.num_tokens for item in layout.items):
                raise invalid(part.param, "it is too short for this model to make a token of it")
            layouts.append(file.with_preprocess_costs(layout))
        return layouts

    def _split_overrides(self, overrides: ProcessorOptions) -> dict[Modality, ProcessorOptions]:
        """Splits overrides by modality. An unknown name goes to every processor, which raises ValueError."""
        known_names = {name for processor in self._processors.values() for name in processor.override_names}
        by_modality: dict[Modality, ProcessorOptions] = {}
        for modality, processor in self._processors.items():
            names_of_others = known_names.difference(processor.override_names)
            own = {name: value for name, value in overrides.items() if name not in names_of_others}
            processor.resolve_options(own, low_detail=False, num_attachments=1)
            by_modality[modality] = own
        return by_modality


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

    def build(
        self, messages: Sequence[Message], options: ChatOptions, media: RequestMedia | None = None
    ) -> tuple[Prompt, tuple[MediaItem, ...]]:
        """Returns the prompt of validated messages whose URLs have been fetched, and each span's item.

        `media` is as in `MultiModalProcessor.layouts`.
        """
        self.check_num_chars("messages", sum(map(_count_chars, messages)))
        self.check_num_chars("tools", sum(len(tool.description) for tool in options.tools))
        overrides = self.mm_processor.parse_overrides(options.mm_processor_kwargs)
        conversation = parse_messages(messages, self.vocabulary, self.max_json_depth)
        text, parts = self.template.render(conversation, self._template_options(options))
        if not text.startswith(self.bos_token):
            text = self.bos_token + text

        layouts = self.mm_processor.layouts(parts, overrides, media)
        return self.tokenize(text, [part.modality for part in parts], layouts)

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
        if num_tokens >= self.context_length:
            raise self._too_long_error(param, str(num_tokens))

    def check_num_chars(self, param: str, num_chars: int) -> None:
        """Refuses a text that cannot fit the context however it is tokenized, before the cost of trying."""
        min_tokens = num_chars // self.vocabulary.max_token_length
        if min_tokens >= self.context_length:
            raise self._too_long_error(param, f"at least {min_tokens}")

    def _too_long_error(self, param: str, num_tokens: str) -> InvalidRequest:
        return invalid(
            param,
            f"the prompt has {num_tokens} tokens, and the model's maximum context length is "
            f"{self.context_length} tokens, for the prompt and the answer together",
        )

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


def _is_low_detail(part: MediaPart) -> bool:
    """Returns whether an attachment asks for its smallest encoding, which only an image can do."""
    if not isinstance(part.source, Image):
        return False
    if part.source.detail not in ImageDetail.values():
        raise invalid(part.param, f"the detail {part.source.detail} is unknown")
    return part.source.detail == IMAGE_DETAIL_LOW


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
