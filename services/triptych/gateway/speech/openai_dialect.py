"""OpenAI's realtime transcription session: its settings, and the translation of its events.

The settings' classes are named after the keys of OpenAI's JSON, and validation errors quote those names.
In this file an `item` is OpenAI's conversation item, which is one utterance.
"""

import secrets
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from triptych.core.errors import InvalidRequest, RequestError, invalid
from triptych.gateway.errors import error_body
from triptych.gateway.protocol import Int32, JsonObject, OpenAIBaseModel, Text
from triptych.gateway.remote_models import RemoteModels
from triptych.gateway.speech.connection import (
    MAX_TRANSCRIPT_LENGTH,
    RealtimeConnection,
    decode_audio,
    validate_config,
)
from triptych.v1 import transcription_pb2
from triptych.v1.transcription_pb2 import (
    LiveAudio,
    PauseDetection,
    TranscribeRequest,
    TranscribeResponse,
    TranscriptionConfig,
)

_ENCODINGS = {
    "audio/pcm": transcription_pb2.SAMPLE_ENCODING_UNSPECIFIED,
    "audio/pcmu": transcription_pb2.SAMPLE_ENCODING_MULAW,
    "audio/pcma": transcription_pb2.SAMPLE_ENCODING_ALAW,
}
_PCM_SAMPLE_RATE = 24_000
_G711_SAMPLE_RATE = 8000
_TRANSCRIPTION_EVENT_PREFIX = "conversation.item.input_audio_transcription"
_EMPTY_COMMIT_MESSAGE = "there is no audio to commit"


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


class OpenAIDialect:
    """Translates between OpenAI's realtime events and one live `Transcribe` call for the whole session."""

    def __init__(self, connection: RealtimeConnection, models: RemoteModels, model_name: str | None) -> None:
        self._connection = connection
        self._models = models
        self._input = Input(transcription=Transcription(model=model_name))
        self._session_id = secrets.token_hex(8)
        self._has_uncommitted_audio = False
        self._call_model_name = ""
        """The name of the model that the live call went to."""
        self._last_committed_item_id: str | None = None
        self._transcript_item_id = ""
        """The id of the item whose text `_transcript` is collecting."""
        self._transcript = ""

    async def handle_event(self, event: JsonObject) -> None:
        """Acts on one client event, or raises `RequestError`."""
        connection = self._connection
        match event.get("type"):
            case "session.update":
                await self._update_session(event)
            case "input_audio_buffer.append":
                audio = decode_audio(event)
                await self._ensure_call()
                if audio:
                    self._has_uncommitted_audio = True
                await connection.send_audio(audio)
            case "input_audio_buffer.commit":
                if not self._has_uncommitted_audio:
                    raise InvalidRequest(_EMPTY_COMMIT_MESSAGE)
                self._has_uncommitted_audio = False
                request = TranscribeRequest(action=transcription_pb2.UTTERANCE_ACTION_COMMIT)
                await connection.send_request(request)
            case "input_audio_buffer.clear" if not connection.has_call:
                await connection.send_event(_make_event("input_audio_buffer.cleared"))
            case "input_audio_buffer.clear":
                self._has_uncommitted_audio = False
                request = TranscribeRequest(action=transcription_pb2.UTTERANCE_ACTION_CLEAR)
                await connection.send_request(request)
            case other:
                known = "session.update and input_audio_buffer.append, .commit and .clear"
                raise invalid(
                    "type", f"{other!r:.80} is not supported; a transcription session takes {known}"
                )

    def session_event(self, event_type: str) -> JsonObject:
        """Builds an event that reports the session's current settings."""
        session = {
            "type": "transcription",
            "object": "realtime.transcription_session",
            "id": f"sess_{self._session_id}",
            "audio": {"input": self._input.to_json()},
        }
        return _make_event(event_type, session=session)

    def error_event(self, error: RequestError, client_event: JsonObject) -> JsonObject:
        """Builds the event that reports an error, with the id of the client event that caused it."""
        details = error_body(error)["error"]
        if error.message == _EMPTY_COMMIT_MESSAGE:
            details["code"] = "input_audio_buffer_commit_empty"
        event_id = client_event.get("event_id")
        details["event_id"] = event_id[:512] if isinstance(event_id, str) else None
        return _make_event("error", error=details)

    async def _update_session(self, event: JsonObject) -> None:
        """Applies a `session.update` event. If it is refused, the session stays as it was."""
        update = SessionUpdate.from_json_value(event)
        update.refuse_unsupported()
        new_input = self._input.updated_with(update.session.audio.input)
        model = self._models.find_audio_model(new_input.transcription.model)
        if self._connection.has_call and model.name != self._call_model_name:
            raise invalid("model", "it cannot be changed once audio has been sent")
        config = new_input.to_config()
        await validate_config(model, config)
        if self._connection.has_call:
            await self._connection.send_request(TranscribeRequest(config=config))
        self._input = new_input
        await self._connection.send_event(self.session_event("session.updated"))

    async def _ensure_call(self) -> None:
        """Starts the live call, unless it is under way."""
        if self._connection.has_call:
            return
        model = self._models.find_audio_model(self._input.transcription.model)
        self._call_model_name = model.name
        await self._connection.start_call(model, self._input.to_config(), self._on_response)

    async def _on_response(self, response: TranscribeResponse) -> None:
        for event in self._translate_response(response):
            await self._connection.send_event(event)

    def _translate_response(self, response: TranscribeResponse) -> list[JsonObject]:
        """Returns the events for one response of the live call."""
        item_id = f"item_{self._session_id}{response.utterance}"
        position_ms = round(1000 * response.position_seconds)
        match response.event:
            case transcription_pb2.UTTERANCE_EVENT_SPEECH_STARTED:
                event_type = "input_audio_buffer.speech_started"
                return [_make_event(event_type, item_id=item_id, audio_start_ms=position_ms)]
            case transcription_pb2.UTTERANCE_EVENT_SPEECH_STOPPED:
                event_type = "input_audio_buffer.speech_stopped"
                return [_make_event(event_type, item_id=item_id, audio_end_ms=position_ms)]
            case transcription_pb2.UTTERANCE_EVENT_CLEARED:
                return [_make_event("input_audio_buffer.cleared")]
            case transcription_pb2.UTTERANCE_EVENT_COMMITTED:
                return self._commit_events(item_id)
            case _:
                return self._transcript_events(response, item_id)

    def _commit_events(self, item_id: str) -> list[JsonObject]:
        """Returns the events that add a committed utterance to the conversation, after the previous one."""
        previous_item_id = self._last_committed_item_id
        self._last_committed_item_id = item_id
        item = {
            "id": item_id,
            "object": "realtime.item",
            "type": "message",
            "role": "user",
            "status": "completed",
            "content": [{"type": "input_audio"}],
        }
        return [
            _make_event("input_audio_buffer.committed", item_id=item_id, previous_item_id=previous_item_id),
            _make_event("conversation.item.added", item=item, previous_item_id=previous_item_id),
        ]

    def _transcript_events(self, response: TranscribeResponse, item_id: str) -> list[JsonObject]:
        """Returns a delta event for new text, or the completed event for an utterance's last response."""
        if item_id != self._transcript_item_id:
            self._transcript_item_id = item_id
            self._transcript = ""
        self._transcript = (self._transcript + response.text)[-MAX_TRANSCRIPT_LENGTH:]
        if response.HasField("summary"):
            completed = _make_event(
                f"{_TRANSCRIPTION_EVENT_PREFIX}.completed",
                item_id=item_id,
                content_index=0,
                transcript=self._transcript,
                usage={"type": "duration", "seconds": response.summary.duration_seconds},
            )
            return [completed]
        if response.text:
            event_type = f"{_TRANSCRIPTION_EVENT_PREFIX}.delta"
            return [_make_event(event_type, item_id=item_id, content_index=0, delta=response.text)]
        return []


def _make_event(event_type: str, **fields: object) -> JsonObject:
    """Builds a server event with a new random id."""
    return {"type": event_type, "event_id": f"event_{secrets.token_hex(10)}", **fields}
