"""Prepares the requests to a transcription model: an uploaded file, a conversation, or a clip to encode."""

import asyncio
import io
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from triptych.core.admission import charge_bytes
from triptych.core.errors import TooLarge, invalid
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.core.sizes import MIB, format_size
from triptych.models.processing import MediaItem
from triptych.tokenizer.chat.conversation import MediaPart
from triptych.tokenizer.media.audio import AudioReader
from triptych.tokenizer.media.sources import MediaSource, read_source
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.speech.transcriber import Transcriber
from triptych.tokenizer.thread_pools import run_in_media_pool
from triptych.tokenizer.validation import parse_output_options
from triptych.v1.inference_pb2 import GenerateRequest
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscriptionConfig

_MAX_UPLOAD_BYTES_IN_MEMORY = 2 * MIB
_WRITE_BYTES = 4 * MIB
"""The most of an upload that is written before other calls have their turn on the event loop."""
_ENCODE_AUDIO_SECONDS = 70
"""How much of a file Encode reads. It is longer than any window, so it shows whether the audio fits one."""

_SPEECH_PARAMS = (
    "max_tokens",
    "temperature",
    "seed",
    "stop",
    "include_stop_str_in_output",
    "n",
    "repetition_detection",
    "priority",
    "thinking_token_budget",
)
"""The sampling parameters that a speech model honors in a chat request, or that cannot change its answer."""
_NEUTRAL_VALUES = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "skip_special_tokens": (True,),
}
"""The values of other parameters that a speech model accepts, because they change nothing."""


async def receive_audio(
    transcriber: Transcriber, requests: AsyncIterator[TranscribeRequest], max_bytes: int
) -> AudioReader:
    """Receives a Transcribe call's file and opens it.

    The whole file is spooled to disk first, since some containers keep their index at the end.
    """
    file = tempfile.SpooledTemporaryFile(_MAX_UPLOAD_BYTES_IN_MEMORY)  # noqa: SIM115
    try:
        async for request in requests:
            if not request.HasField("audio"):
                raise invalid("audio", "for a file, every message after the first must have it")
            # Each access to the field copies it.
            audio = memoryview(request.audio)
            if file.tell() + len(audio) > max_bytes:
                problem = f"the file is larger than {format_size(max_bytes)} (--max-audio-bytes)"
                raise TooLarge(f"audio: {problem}", "audio")
            charge_bytes(len(audio))
            for start in range(0, len(audio), _WRITE_BYTES):
                file.write(audio[start : start + _WRITE_BYTES])
                await asyncio.sleep(0)
    except BaseException:
        file.close()
        raise
    return await run_in_media_pool(transcriber.open_audio, file, "audio", span_name="open audio")


def check_speech_params(request: GenerateRequest) -> None:
    """Refuses the parameters of a chat request that a speech model cannot honor."""
    for field, value in (*request.sampling.ListFields(), *request.chat.ListFields()):
        if field.name not in _SPEECH_PARAMS and value not in _NEUTRAL_VALUES.get(field.name, ()):
            raise invalid(field.name, "a speech model does not take it")
    if request.structured_output.ListFields():
        raise invalid("structured_output", "a speech model does not take it")


def last_message_sources(
    request: GenerateRequest, sources: Mapping[str, MediaSource]
) -> dict[str, MediaSource]:
    """Returns the audio of the last message, which is all that a speech model transcribes."""
    path = f"messages[{len(request.messages) - 1}]"
    last_sources = {param: source for param, source in sources.items() if param.startswith(path)}
    if not last_sources:
        raise invalid(f"{path}.content", "this model transcribes speech, so the last turn needs a recording")
    return last_sources


def build_speech_request(
    transcriber: Transcriber, request: GenerateRequest, sources: Mapping[str, MediaSource]
) -> ProcessedRequest:
    """Prepares a chat request to a speech model, whose answer is the transcript of `sources`."""
    params = request.sampling
    if params.HasField("max_tokens") and params.max_tokens < 1:
        raise invalid("max_tokens", f"must be at least 1, not {params.max_tokens}")
    transcription = transcriber.parse_config(TranscriptionConfig(temperature=params.temperature))
    audio_files = {param: read_source(source, param) for param, source in sources.items()}
    for param, data in audio_files.items():
        # Opening a file now refuses a bad one before the response stream starts.
        transcriber.open_audio(io.BytesIO(data), param)
    sampling = SamplingParams(
        max_tokens=params.max_tokens or sys.maxsize,
        temperature=transcription.temperature,
        seed=params.seed,
    )
    return ProcessedRequest(
        prompt=Prompt(transcriber.prompt_token_ids(transcription)),
        sampling=sampling,
        output=replace(parse_output_options(params), strip_leading_whitespace=True),
        audio_files=audio_files,
    )


def build_window_item(transcriber: Transcriber, part: MediaPart) -> MediaItem:
    """Returns a speech model's item for an audio file that fits one window."""
    reader = transcriber.open_audio(io.BytesIO(read_source(part.source, part.param)), part.param)
    return transcriber.clip_item(reader.read_seconds(_ENCODE_AUDIO_SECONDS))
