"""Chooses the frames of a video that a model is shown."""

import bisect
from dataclasses import dataclass

from triptych.tokenizer.media.video.track import Track

_MAX_PIXELS_FOR_EXACT_TIMES = 100_000_000
"""Decoding this many takes about a third of a second. Beyond it, keyframes stand in for frames near them."""
_MAX_FRAME_SECONDS = 0.25
"""A frame that stays longer, as in a screen recording, is labelled with the time at which it was sampled."""


@dataclass(frozen=True)
class Sample:
    """A frame's index in its track, and its time in seconds."""

    index: int
    time: float


def sample_frames(track: Track, count: int) -> list[Sample]:
    """Returns what a player shows at `count` even times from the first frame to the last, or every frame."""
    timestamps = track.timestamps
    if count >= len(timestamps):
        return [Sample(index, track.seconds(timestamp)) for index, timestamp in enumerate(timestamps)]
    length = timestamps[-1] - timestamps[0]
    num_intervals = max(count - 1, 1)
    targets = [timestamps[0] + length * index // num_intervals for index in range(count)]
    if track.pixels_to_decode([track.frame_at(target) for target in targets]) > _MAX_PIXELS_FOR_EXACT_TIMES:
        targets = [_nearest_keyframe(track, target, length / num_intervals / 2) for target in targets]
    samples = []
    for target in targets:
        index = track.frame_at(target)
        frame_time = track.seconds(timestamps[index])
        is_recent = track.seconds(target) - frame_time <= _MAX_FRAME_SECONDS
        samples.append(Sample(index, frame_time if is_recent else track.seconds(target)))
    return samples


def _nearest_keyframe(track: Track, target: int, max_distance: float) -> int:
    """Returns the timestamp of the keyframe nearest to `target`, or `target` if none is near enough."""
    after = bisect.bisect(track.keyframe_timestamps, target)
    neighbors = track.keyframe_timestamps[max(after - 1, 0) : after + 1]
    nearest = min(neighbors, key=lambda timestamp: abs(timestamp - target))
    is_shown = nearest >= track.timestamps[0]
    return nearest if is_shown and abs(nearest - target) < max_distance else target
