"""vLLM's `media_io_kwargs`, which say how many frames of a video a model is shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from triptych.core.limits import MAX_SAMPLED_FRAMES
from triptych.core.settings.parsers import json_object

NO_LIMIT = -1
"""The `num_frames` that asks for as many as fit, and the `fps` that asks for the model's own."""
PROCESSOR_NAMES = ("do_sample_frames", "fps", "num_frames")
"""The names under which vLLM's users also give these options in `mm_processor_kwargs`."""
_NAMES_WITHOUT_EFFECT = ("backend", "do_sample_frames", "frame_recovery", "video_backend")
_MIN_FPS = 0.0001
_MAX_FPS = 1000


@dataclass(frozen=True)
class VideoOptions:
    """How a video is sampled. With both options, the one that gives fewer frames decides."""

    num_frames: int | None = None
    fps: float | None = None

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "VideoOptions":
        """Takes the two options from a JSON object. Raises ValueError for a bad value."""
        num_frames = options.get("num_frames")
        is_count = type(num_frames) is int and (
            0 < num_frames <= MAX_SAMPLED_FRAMES or num_frames == NO_LIMIT
        )
        if num_frames is not None and not is_count:
            raise ValueError(
                f"num_frames must be -1 or from 1 to {MAX_SAMPLED_FRAMES}, not {num_frames!r:.40}"
            )
        fps = options.get("fps")
        if fps is None or fps == NO_LIMIT:
            return cls(num_frames)
        if type(fps) not in (int, float) or not _MIN_FPS <= fps <= _MAX_FPS:
            raise ValueError(f"fps must be -1 or from {_MIN_FPS:g} to {_MAX_FPS}, not {fps!r:.40}")
        return cls(num_frames, fps)

    @property
    def is_exact(self) -> bool:
        """Whether the options fix the number of frames, so that it may not be lowered to fit."""
        return bool(self.fps) or self.num_frames not in (None, NO_LIMIT)

    def over(self, defaults: "VideoOptions") -> "VideoOptions":
        """Returns these options if they give anything. As in vLLM, one of them replaces both defaults."""
        return defaults if self == VideoOptions() else self


def unknown_options(media_io_kwargs: Mapping[str, Any]) -> list[str]:
    """Returns the paths of the options that would change something in vLLM, and are not supported."""
    known = ("fps", "num_frames", *_NAMES_WITHOUT_EFFECT)
    names = [f"video.{name}" for name in _video_section(media_io_kwargs) if name not in known]
    return names + [name for name, value in media_io_kwargs.items() if name != "video" and value]


def video_options(media_io_kwargs: Mapping[str, Any]) -> VideoOptions:
    return VideoOptions.read(_video_section(media_io_kwargs))


def parse_media_io_kwargs(text: str) -> dict[str, Any]:
    """Parses the flag's JSON, and checks its values."""
    media_io_kwargs = json_object(text)
    video_options(media_io_kwargs)
    return media_io_kwargs


def _video_section(media_io_kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    section = media_io_kwargs.get("video") or {}
    if not isinstance(section, dict):
        raise ValueError('video must be an object, such as {"num_frames": 8}')
    return section
