"""What is known of a video's picture track before its frames are decoded."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from triptych.tokenizer.media.imaging.geometry import Geometry


@dataclass(frozen=True)
class Track:
    """A track's frames, which are indexed in the order that they are shown. Timestamps count `time_base`s."""

    stream_index: int
    time_base: Fraction
    timestamps: Sequence[int]
    end_timestamp: int
    """When the last frame ends."""
    keyframe_timestamps: Sequence[int]
    keyframe_packets: Sequence[int]
    """Each keyframe's place among the track's packets."""
    is_jpeg_list: bool = False
    """Whether the file is JPEGs one after another, which count as a second each."""
    coded_size: tuple[int, int] = (0, 0)
    """The (width, height) of the first frame as it is stored."""
    geometry: Geometry = Geometry((0, 0))  # noqa: RUF009 (it is frozen)

    @property
    def duration(self) -> float:
        return self.seconds(self.end_timestamp)

    def seconds(self, timestamp: int) -> float:
        """Returns the time from the first frame to a timestamp."""
        return float((timestamp - self.timestamps[0]) * self.time_base)

    def frame_at(self, timestamp: int) -> int:
        """Returns the index of the frame that a player shows at a timestamp."""
        return max(bisect.bisect_right(self.timestamps, timestamp) - 1, 0)

    def keyframe_before(self, index: int) -> int:
        """Returns the number of the keyframe from which a frame is decoded."""
        return max(bisect.bisect_right(self.keyframe_timestamps, self.timestamps[index]) - 1, 0)

    def pixels_to_decode(self, indices: Sequence[int]) -> int:
        """Returns the size of all the frames that must be decoded to get some, whose indices rise."""
        num_frames = 0
        previous = -1
        for index in indices:
            start = self.frame_at(self.keyframe_timestamps[self.keyframe_before(index)])
            num_frames += index - max(min(start, index) - 1, previous)
            previous = index
        return num_frames * math.prod(self.coded_size)
