"""A request's video: its track, and the frames that are sampled from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from triptych.core.errors import invalid
from triptych.core.kv_cache_spec import cdiv
from triptych.core.sizes import MIB
from triptych.models.processing import MediaLayout
from triptych.tokenizer.media.keys import MediaKeys
from triptych.tokenizer.media.rasters import Raster, RasterFile, RasterJob
from triptych.tokenizer.media.video.sampling import sample_frames
from triptych.tokenizer.media.video.track import Track
from triptych.tokenizer.media.workers import Limits

_READER = "triptych.tokenizer.media.video.reader"
_START_SECONDS = 0.35
_PROBE_CPU_SECONDS = 30
_PROBE_BYTES = 480 * MIB
_DECODE_BYTES = 320 * MIB
_DECODE_BYTES_PER_PIXEL = 48
"""A decoder keeps up to 16 frames of 3 bytes a pixel."""
_SECONDS_PER_PIXEL = 4e-9
_SECONDS_PER_FRAME = 0.02
_MAX_DECODE_SECONDS = 300
"""The longest estimate of a decoding that is begun."""


@dataclass(frozen=True)
class SampledVideo:
    """The `VideoAttachment` that a processor is given."""

    frames: Sequence[Raster]
    times: Sequence[float]
    duration: float
    max_tokens: int

    def with_preprocess_costs(self, layout: MediaLayout) -> MediaLayout:
        """Returns the video's layout with each item's estimates. The items share its frames evenly."""
        items = list(layout.items)
        frames_per_item = cdiv(len(self.frames), len(items))
        for index, frame in enumerate(self.frames):
            items[index // frames_per_item] = frame.with_costs(items[index // frames_per_item])
        return replace(layout, items=tuple(items))


class VideoFile(RasterFile):
    """A video of a request, kept as the bytes of its file."""

    kind = "frame"
    raster_step = "decode video"
    _track: Track | None = None

    @property
    def track(self) -> Track:
        assert self._track, "the file is not open"
        return self._track

    def open_cost(self) -> tuple[float, int]:
        self._track = self._track or self.caches.parsed.get((self.file_hash, "track"))
        return (0, 0) if self._track else (_START_SECONDS, _PROBE_BYTES + len(self.data))

    def open(self) -> None:
        _, num_bytes = self.open_cost()
        if not self._track:
            limits = Limits("video", _PROBE_CPU_SECONDS, num_bytes)
            [self._track] = self.run_step("probe video", f"{_READER}:probe", (), limits)
            num_integers = len(self.track.timestamps) + 2 * len(self.track.keyframe_packets)
            self.caches.parsed.put((self.file_hash, "track"), self.track, 8 * num_integers)

    def sample(self, count: int, max_tokens: int, keys: MediaKeys, speed: float = 1) -> SampledVideo:
        """Returns up to `count` frames from all over the video, with times that are divided by `speed`."""
        samples = sample_frames(self.track, count)
        self.selected = [sample.index for sample in samples]
        frames = [Raster(self, index, self.track.geometry.size, keys) for index in self.selected]
        times = [sample.time / speed for sample in samples]
        return SampledVideo(frames, times, self.track.duration / speed, max_tokens)

    def raster_job(self, indices: Sequence[int]) -> RasterJob:
        track = self.track
        seconds = _START_SECONDS + len(indices) * _SECONDS_PER_FRAME
        seconds += track.pixels_to_decode(indices) * _SECONDS_PER_PIXEL
        if seconds > _MAX_DECODE_SECONDS:
            raise invalid(
                self.param,
                f"the video has so few keyframes for its size that decoding would take over "
                f"{_MAX_DECODE_SECONDS} s; ask for fewer frames, or encode it again",
            )
        width, height = track.coded_size
        num_bytes = _DECODE_BYTES + len(self.data) + width * height * _DECODE_BYTES_PER_PIXEL
        limits = Limits("video", min(_PROBE_CPU_SECONDS + 20 * seconds, 2 * _MAX_DECODE_SECONDS), num_bytes)
        return RasterJob(f"{_READER}:decode", (track, indices), seconds, limits)
