"""Hands each attachment to the family's processor for its modality, with the options that apply to it."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from triptych.core.cancellation import raise_if_cancelled
from triptych.core.errors import StartupError, invalid
from triptych.core.json_text import read_json_object
from triptych.core.prompt import Modality
from triptych.core.settings import Settings, media_io
from triptych.core.settings.media_io import VideoOptions
from triptych.models.processing import AudioProcessor, MediaLayout, MediaProcessor, ProcessorOptions
from triptych.models.video import FrameCaptions
from triptych.tokenizer.chat.conversation import MediaPart
from triptych.tokenizer.media.audio_files import RequestAudio
from triptych.tokenizer.media.images import RequestImages
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.rasters import RasterCaches
from triptych.tokenizer.media.request_media import RequestMedia
from triptych.v1.content_pb2 import ChatOptions

logger = logging.getLogger(__name__)

Overrides = Mapping[Modality, ProcessorOptions]
"""The `mm_processor_kwargs` of the server and of a request, by the modality that reads them."""


class MultiModalProcessor:
    """A model's processors, by modality. A text-only model has none."""

    def __init__(
        self,
        processors: Mapping[Modality, MediaProcessor[Any]],
        revision: str,
        settings: Settings,
        frame_captions: FrameCaptions,
    ) -> None:
        self._processors = processors
        self._settings = settings
        self._raster_caches = RasterCaches()
        self.frame_captions = frame_captions
        self.shows_pages = "image" in processors and settings.media_limit("image") > 0
        """Whether the model is given the pictures of a document's pages."""
        self.placeholder_tokens: dict[Modality, str] = {}
        self.embed_token_by_modality: dict[Modality, str] = {}
        self.keys: dict[Modality, MediaKeys] = {}
        for modality, processor in processors.items():
            self.placeholder_tokens[modality] = processor.placeholder_token
            self.embed_token_by_modality[modality] = processor.embed_token
            self.keys[modality] = MediaKeys(revision, settings.requested_dtype, processor.settings)
        try:
            self._split_overrides(settings.mm_processor_kwargs)
            processor_options = VideoOptions.read(settings.mm_processor_kwargs)
        except ValueError as error:
            raise StartupError(f"--mm-processor-kwargs: {error}") from None
        self._video_options = media_io.video_options(settings.media_io_kwargs).over(processor_options)
        if unknown := media_io.unknown_options(settings.media_io_kwargs):
            logger.warning("--media-io-kwargs: %s is ignored", ", ".join(unknown))

    def parse_overrides(self, mm_processor_kwargs: str) -> Overrides:
        """Lays a request's JSON `mm_processor_kwargs` over the server's, and returns them by modality."""
        if not self._processors:
            return {}
        param = "mm_processor_kwargs"
        requested = read_json_object(mm_processor_kwargs, param, self._settings.max_json_depth)
        try:
            return self._split_overrides({**self._settings.mm_processor_kwargs, **requested})
        except ValueError as error:
            raise invalid(param, str(error)) from None

    def parse_video_options(self, options: ChatOptions) -> VideoOptions:
        """Returns how a request's videos are sampled: as either of its two fields says, or else the flags."""
        video_options = self._video_options
        if "image" not in self._processors:
            return video_options
        for param in ("mm_processor_kwargs", "media_io_kwargs"):
            requested = read_json_object(getattr(options, param), param, self._settings.max_json_depth)
            try:
                if param == "mm_processor_kwargs":
                    video_options = VideoOptions.read(requested).over(video_options)
                elif unknown := media_io.unknown_options(requested):
                    raise ValueError(
                        f"{unknown[0][:40]!r} is not supported, only video.num_frames and video.fps"
                    )
                else:
                    video_options = media_io.video_options(requested).over(video_options)
            except ValueError as error:
                raise invalid(param, str(error)) from None
        return video_options

    def new_request_media(self, count_page_tokens: Callable[[str], int], context_length: int) -> RequestMedia:
        """Returns an empty set of attachments for one request."""
        settings = self._settings
        media = RequestMedia(
            self._raster_caches, count_page_tokens, context_length, settings.max_image_pixels
        )
        if "image" in self._processors:
            media.images = RequestImages(self.keys["image"], settings)
        if "audio" in self._processors:
            processor = cast(AudioProcessor, self._processors["audio"])
            media.audio = RequestAudio(self.keys["audio"], processor, settings)
        return media

    def layouts(
        self, parts: Sequence[MediaPart], overrides: Overrides, media: RequestMedia
    ) -> list[MediaLayout]:
        """Returns the layout of each of a prompt's attachments, from their headers."""
        files: dict[str, Any] = {}
        plain_parts = [part for part in parts if part.attachment is None]
        if media.images:
            files |= media.images.open(
                {each.param: each.source for each in plain_parts if each.modality == "image"}
            )
        if media.audio:
            for part in plain_parts:
                if part.modality == "audio":
                    files[part.param] = media.audio.open(part.source, part.param)

        num_attachments = Counter(part.modality for part in parts)
        layouts = []
        for part in parts:
            file = part.attachment or files[part.param]
            layout = self.layout(part, file, overrides, num_attachments[part.modality])
            layouts.append(file.with_preprocess_costs(layout))
        return layouts

    def layout(self, part: MediaPart, file: Any, overrides: Overrides, num_attachments: int) -> MediaLayout:
        """Returns the layout of a part's file, which is one of `num_attachments` of its modality."""
        raise_if_cancelled()
        processor = self._processors[part.modality]
        options = processor.resolve_options(
            {**overrides[part.modality], **(part.overrides or {})},
            low_detail=part.is_low_detail,
            num_attachments=num_attachments,
        )
        layout = processor.layout(file, options)
        if not all(item.num_tokens for item in layout.items):
            raise invalid(part.param, "it is too short for this model to make a token of it")
        return replace(layout, text=part.caption + layout.text)

    def _split_overrides(self, overrides: ProcessorOptions) -> Overrides:
        """Splits overrides by modality. An unknown name goes to every processor, which raises ValueError."""
        known_names = {name for processor in self._processors.values() for name in processor.override_names}
        if "image" in self._processors:
            known_names.update(media_io.PROCESSOR_NAMES)
        by_modality: dict[Modality, ProcessorOptions] = {}
        for modality, processor in self._processors.items():
            names_of_others = known_names.difference(processor.override_names)
            own = {name: value for name, value in overrides.items() if name not in names_of_others}
            processor.resolve_options(own, low_detail=False, num_attachments=1)
            by_modality[modality] = own
        return by_modality
