"""The settings of OpenAI's transcription session."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from triptych.gateway.requests.parameters import Int32, Parameters, Text
from triptych.v1 import transcription_pb2 as wire

_ENCODINGS = {
    "audio/pcm": wire.SAMPLE_ENCODING_UNSPECIFIED,
    "audio/pcmu": wire.SAMPLE_ENCODING_MULAW,
    "audio/pcma": wire.SAMPLE_ENCODING_ALAW,
}


class Format(Parameters):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Int32 | None = None


class Transcription(Parameters):
    model: Text | None = None
    language: Text | None = None
    prompt: Text | None = None


class TurnDetection(Parameters):
    # Nothing here responds.
    without_effect = ("create_response", "interrupt_response", "idle_timeout_ms")

    type: Literal["server_vad"] = "server_vad"
    threshold: float = 0.5
    prefix_padding_ms: Int32 = 300
    silence_duration_ms: Int32 = 500


class Input(Parameters):
    without_effect = ("noise_reduction",)

    format: Format = Field(default_factory=Format)
    transcription: Annotated[Transcription, BeforeValidator(lambda given: given or {})] = Field(
        default_factory=Transcription
    )
    turn_detection: TurnDetection | None = Field(default_factory=TurnDetection)

    def under(self, changes: "Input") -> "Input":
        """What an update leaves out stays as it was."""
        given = {
            name: getattr(changes, name) for name in changes.model_fields_set & Input.model_fields.keys()
        }
        words = self.transcription.model_copy(update=changes.transcription.model_dump(exclude_unset=True))
        return self.model_copy(update=given | {"transcription": words})

    def describe(self) -> dict[str, Any]:
        format = self.format.model_dump(include={"type"})
        detection = self.turn_detection and self.turn_detection.model_dump(
            include=set(TurnDetection.model_fields)
        )
        return {
            "format": format | ({"rate": self._rate} if self.format.type == "audio/pcm" else {}),
            "transcription": self.transcription.model_dump(include=set(Transcription.model_fields)),
            "turn_detection": detection,
            "noise_reduction": None,
        }

    def to_config(self) -> wire.TranscriptionConfig:
        live = wire.LiveAudio(encoding=_ENCODINGS[self.format.type], sample_rate=self._rate)
        if self.turn_detection:
            names = set(wire.PauseDetection.DESCRIPTOR.fields_by_name)
            live.pause_detection.CopyFrom(
                wire.PauseDetection(**self.turn_detection.model_dump(include=names))
            )
        words = self.transcription
        return wire.TranscriptionConfig(language=words.language or "", prompt=words.prompt or "", live=live)

    @property
    def _rate(self) -> int:
        return self.format.rate or (24_000 if self.format.type == "audio/pcm" else 8000)


class Audio(Parameters):
    input: Input = Field(default_factory=Input)


class Session(Parameters):
    without_effect = ("id", "object", "tracing")
    neutral: ClassVar = {"include": ([],)}

    type: Literal["transcription"] = "transcription"
    audio: Audio = Field(default_factory=Audio)


class SessionUpdate(Parameters):
    without_effect = ("type", "event_id")

    session: Session
