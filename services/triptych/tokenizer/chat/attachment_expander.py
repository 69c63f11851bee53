"""Replaces a conversation's videos and documents with their frames and pages, within the model's context."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from triptych.core.errors import InvalidRequest, invalid
from triptych.core.prompt import Prompt
from triptych.core.settings.media_io import VideoOptions
from triptych.models.processing import MediaItem
from triptych.tokenizer.chat.conversation import Conversation, MediaPart, Part, media_parts
from triptych.tokenizer.chat.document_parts import DocumentParts
from triptych.tokenizer.chat.multimodal import MultiModalProcessor, Overrides
from triptych.tokenizer.chat.template import ChatTemplate
from triptych.tokenizer.chat.video_parts import VideoParts
from triptych.tokenizer.media.documents.files import DocumentFile
from triptych.tokenizer.media.documents.pages import format_pages
from triptych.tokenizer.media.request_media import RequestMedia
from triptych.tokenizer.media.video.files import VideoFile
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.content_pb2 import Document, Video

Rendered = tuple[Prompt, tuple[MediaItem, ...]]

_ANSWER_TOKENS = 256
"""The room that videos leave for an answer, or an eighth of the context if that is less."""


class AttachmentExpander:
    """The videos and documents of one conversation, which it opens."""

    def __init__(
        self,
        conversation: Conversation,
        media: RequestMedia,
        *,
        mm_processor: MultiModalProcessor,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        overrides: Overrides,
        video_options: VideoOptions,
        context_length: int,
    ) -> None:
        self._conversation = conversation
        self._context_length = context_length
        self._videos: dict[str, VideoParts] = {}
        self._documents: dict[str, DocumentParts] = {}
        parts = media_parts(conversation)
        num_videos = sum(isinstance(part.source, Video) for part in parts)
        for part in parts:
            if not isinstance(part.source, Video | Document):
                continue
            file = media.raster_file(part.source, part.param)
            file.open()
            if isinstance(file, VideoFile):
                # The share does not depend on the text, so each turn of a conversation gets the same frames.
                max_tokens = context_length // 2 // num_videos
                self._videos[part.param] = VideoParts(
                    part,
                    file,
                    video_options,
                    max_tokens,
                    mm_processor,
                    overrides,
                    template.keeps_images_in_place,
                )
            else:
                assert isinstance(file, DocumentFile)
                self._documents[part.param] = DocumentParts(part, file, mm_processor, overrides, vocabulary)

    def fit(self, render: Callable[[Conversation], Rendered]) -> Rendered:
        """Renders the conversation with every chosen page, and with fewer frames if it must and may."""
        if not self._videos and not self._documents:
            return render(self._conversation)
        num_pages = sum(len(document.file.chosen) for document in self._documents.values())
        max_length = self._context_length - min(_ANSWER_TOKENS, self._context_length // 8)
        while True:
            # A prompt that is far too long is not worth tokenizing.
            max_pages = self._max_pages()
            rendered = render(self._expand(num_pages)) if max_pages == num_pages else None
            length = len(rendered[0].token_ids) if rendered else self._context_length
            if length > max_length and any([video.halve_frames() for video in self._videos.values()]):  # noqa: C419
                continue
            if rendered and length < self._context_length:
                return rendered
            raise self._too_long_error(render, min(max_pages, num_pages - 1))

    def _max_pages(self) -> int:
        """Returns a bound on the pages of all documents that fit, or -1 if the videos alone do not."""
        num_free_tokens = self._context_length - sum(video.num_tokens for video in self._videos.values())
        if num_free_tokens <= 0:
            return -1
        num_pages = 0
        for document in self._documents.values():
            for num_tokens in document.min_page_tokens():
                num_free_tokens -= num_tokens
                if num_free_tokens <= 0:
                    return num_pages
                num_pages += 1
        return num_pages

    def _expand(self, num_pages: int) -> Conversation:
        """Returns the conversation with the first `num_pages` of all its documents' chosen pages."""
        replacements: dict[str, list[Part]] = {param: each.parts() for param, each in self._videos.items()}
        for param, document in self._documents.items():
            replacements[param] = document.parts(num_pages)
            num_pages = max(num_pages - len(document.file.chosen), 0)

        def expand(part: Part) -> list[Part]:
            return replacements.get(part.param, [part]) if isinstance(part, MediaPart) else [part]

        return [
            replace(message, parts=tuple(each for part in message.parts for each in expand(part)))
            for message in self._conversation
        ]

    def _too_long_error(self, render: Callable[[Conversation], Rendered], max_pages: int) -> InvalidRequest:
        """Returns the error that says how many pages would fit, or else that the frames do not."""
        context = f"the model's maximum context length of {self._context_length} tokens"

        def is_too_long(num_pages: int) -> bool:
            prompt, _ = render(self._expand(num_pages))
            return len(prompt.token_ids) >= self._context_length

        num_pages = bisect.bisect_left(range(max_pages + 1), True, key=is_too_long) - 1
        if num_pages < 0 and not self._videos:
            return invalid("messages", f"even without their documents, they are longer than {context}")
        if num_pages < 0:
            param, video = max(self._videos.items(), key=lambda item: item[1].num_tokens)
            problem = f"with this video's {video.num_frames} frames, the prompt is longer than {context}"
            return invalid(
                param, f"{problem}; lower num_frames or fps in media_io_kwargs, or shorten the text"
            )
        for document in self._documents.values():
            if num_pages < len(document.file.chosen):
                break
            num_pages -= len(document.file.chosen)
        chosen = document.file.chosen
        advice = (
            f'as with pages "{format_pages(chosen[:num_pages])[:200]}"' if num_pages else "not even the first"
        )
        if document.has_images:
            advice += '; more fit with content "text"' + (
                "" if document.is_low_detail else ' or detail "low"'
            )
        problem = f"the document is too long for {context}: {num_pages} of its {len(chosen)} pages would fit"
        return invalid(document.file.param, f"{problem}, {advice}")
