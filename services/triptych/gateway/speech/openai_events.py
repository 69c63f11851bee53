"""Translates the events of OpenAI's realtime transcription session.

In this file an `item` is OpenAI's conversation item, which is one utterance.
"""

import secrets

from triptych.core.errors import InvalidRequest, RequestError, invalid
from triptych.gateway.errors import error_body
from triptych.gateway.protocol import JsonObject
from triptych.gateway.remote_models import RemoteModels
from triptych.gateway.speech.connection import (
    MAX_TRANSCRIPT_LENGTH,
    RealtimeConnection,
    decode_audio,
    validate_config,
)
from triptych.gateway.speech.openai_session import Input, SessionUpdate, Transcription
from triptych.v1 import transcription_pb2
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse

_TRANSCRIPTION_EVENT_PREFIX = "conversation.item.input_audio_transcription"
_EMPTY_COMMIT_MESSAGE = "there is no audio to commit"


class OpenAIEventHandler:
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
