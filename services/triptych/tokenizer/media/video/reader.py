"""The jobs that parse a video with FFmpeg, in a subprocess.

Neither trusts the file's duration or index, which a browser's recording lacks. Both pass over its packets,
which is quick, and decode only from the keyframe before each frame that is wanted.
"""

import io
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

import av
from av.stream import Discard, Disposition

from triptych.core.limits import MAX_VIDEO_FRAMES, MAX_VIDEO_PIXELS, MAX_VIDEO_SECONDS
from triptych.tokenizer.media.containers import open_container
from triptych.tokenizer.media.video.pixels import FrameConverter, read_geometry
from triptych.tokenizer.media.video.track import Track
from triptych.tokenizer.media.workers import MediaError

_VIDEO_FORMATS = "mov,matroska,avi,gif,apng,mpegts,mpeg,flv,asf,ogg,jpeg_pipe,mjpeg"
_FORMATS = f"{_VIDEO_FORMATS},mp3,wav,flac,aac"
"""There is no playlist, which would name other files. Sound files are opened to say what they are."""
_CUMULATIVE_FORMATS = ("gif", "apng")
"""Formats in which a frame may be drawn over all those before it, whatever its flags say."""
_JPEG_LIST_FORMATS = ("jpeg_pipe", "mjpeg")
_MAX_LEADING_FRAMES = 4
"""The most B-frames that are stored after a keyframe, shown before it, and need the previous one too."""
_COMPRESSED_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4")
_MIN_ZERO_BYTES = 16
_MAX_JITTER_SECONDS = 0.5
_DECODER_THREADS = 2
_MAX_NEIGHBOR_DISTANCE = 4
"""A frame that stands in for one further away than this counts as lost."""
_TOO_LONG = (
    f"the video is longer than the limit of {MAX_VIDEO_SECONDS // 3600} hours or {MAX_VIDEO_FRAMES:,} frames"
)
_DAMAGED = "the video is too damaged to read"


class _Clock:
    """Gives each of a stream's packets, in the file's order, the timestamp at which it is shown."""

    def __init__(self, format_name: str) -> None:
        self._format_name = format_name
        self._number = -1
        self._offset = 0
        self._last_dts: int | None = None
        self._end = 0

    def timestamp(self, packet: Any) -> int:
        self._number += 1
        # AVI stores only the order of decoding.
        timestamp: int | None = packet.dts if self._format_name == "avi" or packet.pts is None else packet.pts
        if self._format_name in _JPEG_LIST_FORMATS or timestamp is None:
            return self._number
        if packet.dts is not None:
            is_restart = (
                self._last_dts is not None
                and (self._last_dts - packet.dts) * packet.time_base > _MAX_JITTER_SECONDS
            )
            if is_restart:
                # Files that were joined end to end each count from their own start.
                self._offset = self._end - timestamp
            self._last_dts = packet.dts
        timestamp += self._offset
        self._end = max(self._end, timestamp + (packet.duration or 1))
        return timestamp


class _Packets:
    """The timestamps of one stream's packets, as they are added in the file's order."""

    def __init__(self, format_name: str, codec_name: str) -> None:
        self._clock = _Clock(format_name)
        self._has_keyframes = format_name not in _CUMULATIVE_FORMATS
        self._can_be_zeros = codec_name not in _COMPRESSED_CODECS
        self.count = 0
        self.timestamps = array("q")
        self.last_duration = 0
        self.keyframe_timestamps = array("q")
        self.keyframe_packets = array("q")

    def add(self, packet: Any) -> None:
        timestamp = self._clock.timestamp(packet)
        # A download that has stopped may leave zeros in place of the rest.
        is_missing = packet.is_corrupt or not (
            self._can_be_zeros or any(memoryview(packet)[:_MIN_ZERO_BYTES])
        )
        is_later = not self.keyframe_timestamps or timestamp > self.keyframe_timestamps[-1]
        if packet.is_keyframe and self._has_keyframes and is_later and not is_missing:
            self.keyframe_timestamps.append(timestamp)
            self.keyframe_packets.append(self.count)
        # A trimmed video keeps the frames before its start, which later ones are decoded from.
        if not packet.is_discard and not is_missing:
            self.timestamps.append(timestamp)
            self.last_duration = packet.duration or self.last_duration
        self.count += 1
        if self.count > MAX_VIDEO_FRAMES:
            raise MediaError(_TOO_LONG)


def probe(data: bytes) -> Iterator[Track]:
    """Yields a file's picture track."""
    with _open(data) as container:
        track = _list_frames(container)
    if track.duration > MAX_VIDEO_SECONDS:
        raise MediaError(_TOO_LONG)
    with _open(data) as container, closing(_decode(container, track, [0])) as frames:
        frame = next(frames)
        geometry = read_geometry(frame, container.streams[track.stream_index])
    yield replace(track, coded_size=(frame.width, frame.height), geometry=geometry)


def decode(data: bytes, track: Track, indices: Sequence[int]) -> Iterator[tuple[tuple[int, int], bytes]]:
    """Yields the size and the RGB bytes of some frames, whose indices rise."""
    converter = FrameConverter(track.geometry, track.coded_size)
    with _open(data) as container:
        for frame in _decode(container, track, indices):
            try:
                image = converter.convert(frame)
            except (av.FFmpegError, ValueError):
                raise MediaError(f"the video's pixel format, {frame.format.name}, cannot be shown") from None
            yield image.size, image.tobytes()


def _open(data: bytes) -> Any:
    try:
        return open_container(io.BytesIO(data), _FORMATS)
    except (av.FFmpegError, OSError, ValueError):
        if data[4:8] == b"ftyp":
            raise MediaError(f"{_DAMAGED}: its index is missing, as when an MP4 is cut short") from None
        raise MediaError(
            "this is not a video that can be read (MP4, MOV, WebM, MKV, AVI, GIF and so on)"
        ) from None


def _demux(container: Any, streams: Sequence[Any]) -> Iterator[Any]:
    """Yields the packets of some streams, up to the end of the file or the point where it is cut off."""
    for stream in container.streams:
        if stream not in streams:
            stream.discard = Discard.all
    with suppress(av.FFmpegError, OSError, IndexError):
        yield from (packet for packet in container.demux(*streams) if packet.size)


def _list_frames(container: Any) -> Track:
    """Returns the track that a player would show, without its sizes."""
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise MediaError("the file has only sound" if container.streams.audio else "the file has no pictures")
    format_name = container.format.name
    by_stream = {
        each.index: _Packets(format_name, each.codec_context and each.codec_context.codec.canonical_name)
        for each in streams
    }
    for packet in _demux(container, streams):
        by_stream[packet.stream_index].add(packet)

    def rank(stream: Any) -> tuple[bool, bool, int]:
        # Cover art may be a track of one frame that is not marked as such.
        num_frames = len(by_stream[stream.index].timestamps)
        return num_frames > 1, bool(stream.disposition & Disposition.default), num_frames

    stream = max(streams, key=rank)
    packets = by_stream[stream.index]
    if not stream.codec_context:
        raise MediaError("the video's codec is not supported; convert it to H.264")
    if stream.codec_context.width * stream.codec_context.height > MAX_VIDEO_PIXELS:
        raise MediaError(
            f"the video's frames are larger than the limit of {MAX_VIDEO_PIXELS // 10**6} megapixels"
        )
    timestamps = array("q", sorted(packets.timestamps))
    if not timestamps:
        raise MediaError(f"{_DAMAGED}: it has no frames")
    keyframe_timestamps = packets.keyframe_timestamps or timestamps[:1]
    if format_name == "avi" and stream.codec_context.has_b_frames:
        # These files do not say when a keyframe is shown, so it is taken to be as late as it can be.
        latest = (number + _MAX_LEADING_FRAMES for number in packets.keyframe_packets[1:])
        keyframe_timestamps[1:] = array(
            "q", (timestamps[index] for index in latest if index < len(timestamps))
        )
    is_jpeg_list = format_name in _JPEG_LIST_FORMATS
    return Track(
        stream_index=stream.index,
        time_base=Fraction(1) if is_jpeg_list else stream.time_base,
        timestamps=timestamps,
        end_timestamp=timestamps[-1] + (1 if is_jpeg_list else max(packets.last_duration, 1)),
        keyframe_timestamps=keyframe_timestamps,
        keyframe_packets=packets.keyframe_packets or [0],
        is_jpeg_list=is_jpeg_list,
    )


def _decode(container: Any, track: Track, indices: Sequence[int]) -> Generator[Any]:
    """Yields some frames, whose indices rise. As in a player, one that is lost gives way to its neighbour."""
    wanted = deque(indices)
    num_lost = 0
    previous = None

    def take(frame: Any, timestamp: int) -> Any:
        nonlocal num_lost
        num_lost += abs(track.frame_at(timestamp) - wanted.popleft()) > _MAX_NEIGHBOR_DISTANCE
        if num_lost > max(len(indices) // 2, 1):
            raise MediaError(f"{_DAMAGED}: most of its frames cannot be decoded")
        return frame

    def next_start() -> int:
        return track.keyframe_packets[track.keyframe_before(wanted[0])]

    for frame, timestamp in _decode_from_keyframes(container, track, next_start):
        while wanted and timestamp >= track.timestamps[wanted[0]]:
            start = track.keyframe_timestamps[track.keyframe_before(wanted[0])]
            if timestamp > track.timestamps[wanted[0]] and previous and previous[1] >= start:
                yield take(*previous)
            else:
                yield take(frame, timestamp)
        if not wanted:
            return
        previous = (frame, timestamp)
    if previous is None:
        raise MediaError(f"{_DAMAGED}: its frames cannot be decoded")
    while wanted:
        yield take(*previous)


def _decode_from_keyframes(
    container: Any, track: Track, next_start: Callable[[], int]
) -> Iterator[tuple[Any, int]]:
    """Yields frames with their timestamps, and skips the packets whose numbers are below `next_start()`."""
    stream = container.streams[track.stream_index]
    decoder = stream.codec_context
    decoder.options = {"max_pixels": str(MAX_VIDEO_PIXELS)}
    decoder.thread_type = "AUTO"
    decoder.thread_count = _DECODER_THREADS
    format_name = container.format.name
    clock = _Clock(format_name)
    index = -1

    def decode_packet(packet: Any) -> Iterator[tuple[Any, int]]:
        nonlocal index
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            return
        for frame in frames:
            if format_name == "avi":
                # A frame's place follows from the number of the packet that brought it out of the decoder.
                index = index + 1 if frame.dts is None else frame.dts - decoder.reorder_depth
                yield frame, track.timestamps[min(max(index, 0), len(track.timestamps) - 1)]
            elif frame.pts is not None:
                yield frame, frame.pts

    start = next_start()
    for number, packet in enumerate(_demux(container, [stream])):
        packet.pts = clock.timestamp(packet)
        if number < start:
            continue
        packet.dts = number
        yield from decode_packet(packet)
        start = next_start()
        if start > number + 1:
            decoder.flush_buffers()
    yield from decode_packet(None)
