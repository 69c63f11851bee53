"""The text in which SmolVLM2 was trained to see a video. Each frame is one crop."""

from datetime import timedelta
from types import MappingProxyType

from triptych.models.video import FrameCaptions, VideoAttachment, minutes_and_seconds

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


class SmolVLMCaptions(FrameCaptions):
    """The captions of transformers' `SmolVLMProcessor`."""

    fps = 1.0
    image_overrides = MappingProxyType({"do_image_splitting": False})
    ending = "\n\n"

    def introduction(self, video: VideoAttachment) -> str:
        count = in_words(len(video.frames))
        duration = timedelta(seconds=int(video.duration))
        return f"You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"

    def caption(self, time: float) -> str:
        return f"\nFrame from {minutes_and_seconds(time)}:"


def in_words(number: int) -> str:
    """Spells a number below 1,000 as num2words does."""
    if number < 20:
        return _BELOW_TWENTY.split()[number]
    if number < 100:
        tens, ones = divmod(number, 10)
        return _TENS.split()[tens - 2] + (f"-{in_words(ones)}" if ones else "")
    hundreds, rest = divmod(number, 100)
    return f"{in_words(hundreds)} hundred" + (f" and {in_words(rest)}" if rest else "")
