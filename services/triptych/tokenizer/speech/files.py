"""A file's way from the upload to a stream of samples."""

import tempfile
from collections.abc import AsyncIterator
from typing import IO

from triptych.core.admission import charge_bytes
from triptych.core.errors import TooLarge, invalid
from triptych.core.sizes import MIB, format_size
from triptych.tokenizer.media.audio import AudioFile
from triptych.tokenizer.media.samples import Samples
from triptych.tokenizer.threads import run_in_media_pool
from triptych.v1.transcription_pb2 import TranscribeRequest

_IN_MEMORY_BYTES = 2 * MIB


async def receive_file(requests: AsyncIterator[TranscribeRequest], max_bytes: int) -> IO[bytes]:
    """Whole, since some containers keep their index at the end, but on disk."""
    file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
    try:
        async for request in requests:
            if not request.HasField("audio"):
                raise invalid("audio", "for a file, every message after the first must have it")
            if file.tell() + len(request.audio) > max_bytes:
                problem = f"the file is larger than {format_size(max_bytes)} (--max-audio-bytes)"
                raise TooLarge(f"audio: {problem}", "audio")
            charge_bytes(len(request.audio))
            file.write(request.audio)
    except BaseException:
        file.close()
        raise
    return file


async def blocks_of(recording: AudioFile) -> AsyncIterator[Samples]:
    while len(block := await run_in_media_pool(None, recording.read)):
        yield block
