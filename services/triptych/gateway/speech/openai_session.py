"""The settings of OpenAI's realtime transcription session.

The classes are named after the keys of OpenAI's JSON, and validation errors quote those names.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from triptych.gateway.protocol import Int32, JsonObject, OpenAIBaseModel, Text
from triptych.v1 import transcription_pb2
from triptych.v1.transcription_pb2 import LiveAudio, PauseDetection, TranscriptionConfig

_ENCODINGS = {
    "audio/pcm": transcription_pb2.SAMPLE_ENCODING_UNSPECIFIED,
    "audio/pcmu": transcription_pb2.SAMPLE_ENCODING_MULAW,
    "audio/pcma": transcription_pb2.SAMPLE_ENCODING_ALAW,
}
_PCM_SAMPLE_RATE = 24_000
_G711_SAMPLE_RATE = 8000


class Format(OpenAIBaseModel):
    """The encoding of the input audio: 16-bit PCM, G.711 mu-law or G.711 A-law."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Int32 | None = None

    @property
    def sample_rate(self) -> int:
        """The sample rate in Hz: the one given, or OpenAI's default for the encoding."""
        if self.rate:
            return self.rate
        return _PCM_SAMPLE_RATE if self.type == "audio/pcm" else _G711_SAMPLE_RATE


class Transcription(OpenAIBaseModel):
    """The model that transcribes a session, with its language and prompt."""

    model: Text | None = None
    language: Text | None = None
    prompt: Text | None = None


class TurnDetection(OpenAIBaseModel):
    """The settings of the voice activity detection that splits the audio into utterances."""

    # These control the model's spoken responses, and a transcription session has none.
    ignored_params = ("create_response", "interrupt_response", "idle_timeout_ms")

    type: Literal["server_vad"] = "server_vad"
    threshold: float = 0.5
    prefix_padding_ms: Int32 = 300
    silence_duration_ms: Int32 = 500

    def to_proto(self) -> PauseDetection:
        return PauseDetection(
            threshold=self.threshold,
            prefix_padding_ms=self.prefix_padding_ms,
            silence_duration_ms=self.silence_duration_ms,
        )


def _null_to_empty(value: Any) -> Any:
    return value or {}


class Input(OpenAIBaseModel):
    """A session's `audio.input`, which holds all the settings that a transcription session has."""

    ignored_params = ("noise_reduction",)

    format: Format = Field(default_factory=Format)
    transcription: Annotated[Transcription, BeforeValidator(_null_to_empty)] = Field(
        default_factory=Transcription
    )
    turn_detection: TurnDetection | None = Field(default_factory=TurnDetection)

    def updated_with(self, update: "Input") -> Self:
        """Returns a copy with the fields that `update` sets. `transcription` is updated field by field."""
        names = update.model_fields_set & Input.model_fields.keys()
        changes = {name: getattr(update, name) for name in names}
        transcription_changes = update.transcription.model_dump(exclude_unset=True)
        changes["transcription"] = self.transcription.model_copy(update=transcription_changes)
        return self.model_copy(update=changes)

    def to_json(self) -> JsonObject:
        """Returns the settings as session events report them, without the ignored parameters."""
        audio_format: JsonObject = {"type": self.format.type}
        if self.format.type == "audio/pcm":
            audio_format["rate"] = self.format.sample_rate
        turn_detection = None
        if self.turn_detection:
            turn_detection = self.turn_detection.model_dump(include=set(TurnDetection.model_fields))
        return {
            "format": audio_format,
            "transcription": self.transcription.model_dump(include=set(Transcription.model_fields)),
            "turn_detection": turn_detection,
            "noise_reduction": None,
        }

    def to_config(self) -> TranscriptionConfig:
        """Builds the gRPC config of a live call with these settings."""
        live = LiveAudio(
            encoding=_ENCODINGS[self.format.type],
            sample_rate=self.format.sample_rate,
            pause_detection=self.turn_detection.to_proto() if self.turn_detection else None,
        )
        return TranscriptionConfig(
            language=self.transcription.language or "",
            prompt=self.transcription.prompt or "",
            live=live,
        )


class Audio(OpenAIBaseModel):
    """A session's `audio` object."""

    input: Input = Field(default_factory=Input)


class Session(OpenAIBaseModel):
    """The `session` object of a `session.update` event."""

    ignored_params = ("id", "object", "tracing")
    noop_values: ClassVar = {"include": ([],)}

    type: Literal["transcription"] = "transcription"
    audio: Audio = Field(default_factory=Audio)


class SessionUpdate(OpenAIBaseModel):
    """The client event that changes a session's settings."""

    ignored_params = ("type", "event_id")

    session: Session
