"""The parts that stand for a video in a conversation, and how many frames they have."""

from dataclasses import replace

from triptych.core.errors import invalid
from triptych.core.limits import MAX_SAMPLED_FRAMES
from triptych.core.settings.media_io import NO_LIMIT, VideoOptions
from triptych.tokenizer.chat.conversation import MediaPart, Part, join_texts
from triptych.tokenizer.chat.multimodal import MultiModalProcessor, Overrides
from triptych.tokenizer.media.video.files import VideoFile

DEFAULT_MAX_TOKENS = 8192
DEFAULT_MAX_FRAMES = 32
_DEFAULT_MIN_FRAMES = 4


class VideoParts:
    """One video: as a part for the family's video processor, or else as captions and images.

    `max_tokens` is its share of the context. With `has_caption_parts`, a caption is a part of its own.
    """

    def __init__(
        self,
        part: MediaPart,
        file: VideoFile,
        options: VideoOptions,
        max_tokens: int,
        mm_processor: MultiModalProcessor,
        overrides: Overrides,
        has_caption_parts: bool,
    ) -> None:
        self._part = part
        self._file = file
        self._mm_processor = mm_processor
        self._overrides = overrides
        self._has_caption_parts = has_caption_parts
        self._max_tokens = (
            max_tokens if options.num_frames == NO_LIMIT else min(max_tokens, DEFAULT_MAX_TOKENS)
        )
        self._is_exact = options.is_exact
        self._speed = 1.0
        if file.track.is_jpeg_list:
            # The client has chosen the frames, and `fps` is the rate at which it did.
            self._speed = options.fps or 1.0
            self._is_exact = True
            count = MAX_SAMPLED_FRAMES if options.num_frames in (None, NO_LIMIT) else options.num_frames
        else:
            count = self._count_frames(options)
        self._set_num_frames(count or 1)
        while not self._is_exact and self.num_frames > 1 and self.num_tokens > self._max_tokens:
            self._set_num_frames(max(self.num_frames * self._max_tokens // self.num_tokens, 1))

    def halve_frames(self) -> bool:
        """Halves the number of frames, unless it is fixed or 1. Returns whether it did."""
        if self._is_exact or self.num_frames == 1:
            return False
        self._set_num_frames(self.num_frames // 2)
        return True

    def parts(self) -> list[Part]:
        keys = self._mm_processor.keys
        video = self._file.sample(
            self.num_frames, self._max_tokens, keys.get("video", keys["image"]), self._speed
        )
        if "video" in keys:
            return [replace(self._part, attachment=video)]
        captions = self._mm_processor.frame_captions
        image_part = replace(
            self._part,
            modality="image",
            overrides=captions.image_overrides,
            is_low_detail=captions.image_overrides is None,
        )
        parts: list[Part] = [captions.introduction(video)]
        for frame, time in zip(video.frames, video.times, strict=True):
            if self._has_caption_parts:
                parts += [captions.caption(time), replace(image_part, attachment=frame)]
            else:
                parts.append(replace(image_part, attachment=frame, caption=captions.caption(time)))
        return list(join_texts([*parts, captions.ending]))

    def _count_frames(self, options: VideoOptions) -> int:
        """Returns the number of frames that the options ask for, before any budget."""
        track = self._file.track
        # Durations such as 2.9999 s come from rounded timestamps.
        at_rate = int(track.duration * (options.fps or self._mm_processor.frame_captions.fps) + 0.01)
        if not options.is_exact:
            limit = MAX_SAMPLED_FRAMES if options.num_frames == NO_LIMIT else DEFAULT_MAX_FRAMES
            return min(max(at_rate, _DEFAULT_MIN_FRAMES), limit)
        counts = [len(track.timestamps)]
        if options.fps:
            counts.append(at_rate)
        if options.num_frames and options.num_frames != NO_LIMIT:
            counts.append(options.num_frames)
        if min(counts) > MAX_SAMPLED_FRAMES:
            problem = f"that fps gives {min(counts)} frames, more than the limit of {MAX_SAMPLED_FRAMES}"
            raise invalid(self._part.param, problem)
        return min(counts)

    def _set_num_frames(self, count: int) -> None:
        self.num_frames = min(count, len(self._file.track.timestamps))
        parts = [part for part in self.parts() if isinstance(part, MediaPart)]
        layout = self._mm_processor.layout(parts[0], parts[0].attachment, self._overrides, len(parts))
        self.num_tokens = len(parts) * sum(item.num_tokens for item in layout.items)
        """The tokens of the frames, without the text around them."""
