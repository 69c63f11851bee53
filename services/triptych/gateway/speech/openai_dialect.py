"""OpenAI's realtime transcription events."""

import secrets

from pydantic import ValidationError

from triptych.core.errors import InvalidRequest, RequestError, invalid
from triptych.gateway.errors import envelope, explain
from triptych.gateway.speech.link import MAX_TRANSCRIPT_LENGTH, Json, Link, audio_of
from triptych.gateway.speech.session import Input, SessionUpdate, Transcription
from triptych.v1 import transcription_pb2 as wire
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_EMPTY = "there is no audio to commit"


class OpenAiDialect:
    def __init__(self, link: Link, model: str | None) -> None:
        self._link, self._input = link, Input(transcription=Transcription(model=model))
        self._id, self._has_audio = secrets.token_hex(8), False
        self._writing = self._transcript = ""
        self._called = ""
        self._last_item: str | None = None

    def session_event(self, kind: str) -> Json:
        session = {
            "type": "transcription",
            "object": "realtime.transcription_session",
            "id": f"sess_{self._id}",
        }
        return _event(kind, session=session | {"audio": {"input": self._input.describe()}})

    def error(self, error: RequestError, cause: Json) -> Json:
        details = envelope(error)["error"] | (
            {"code": "input_audio_buffer_commit_empty"} if error.message == _EMPTY else {}
        )
        given = cause.get("event_id")
        return _event("error", error=details | {"event_id": given[:512] if isinstance(given, str) else None})

    async def handle(self, event: Json) -> None:
        link = self._link
        match event.get("type"):
            case "session.update":
                await self._update(event)
            case "input_audio_buffer.append":
                audio = audio_of(event)
                await self._connect()
                self._has_audio |= bool(audio)
                await link.send_audio(audio)
            case "input_audio_buffer.commit":
                if not self._has_audio:
                    raise InvalidRequest(_EMPTY)
                self._has_audio = False
                await link.send(TranscribeRequest(action=wire.UTTERANCE_ACTION_COMMIT))
            case "input_audio_buffer.clear" if not link.is_calling:
                await link.tell(_event("input_audio_buffer.cleared"))
            case "input_audio_buffer.clear":
                self._has_audio = False
                await link.send(TranscribeRequest(action=wire.UTTERANCE_ACTION_CLEAR))
            case other:
                known = "session.update and input_audio_buffer.append, .commit and .clear"
                raise invalid(
                    "type", f"{other!r:.80} is not supported; a transcription session takes {known}"
                )

    async def _update(self, event: Json) -> None:
        try:
            update = SessionUpdate.model_validate(event)
        except ValidationError as error:
            raise explain(error.errors()[0]["loc"], error.errors()[0]["msg"]) from None
        update.refuse_unsupported()
        changed = self._input.under(update.session.audio.input)
        backend = self._link.backends.find_hearing(changed.transcription.model)
        if self._link.is_calling and backend.model.name != self._called:
            raise invalid("model", "it cannot be changed once audio has been sent")
        await self._link.check(backend, changed.to_config())
        if self._link.is_calling:
            await self._link.send(TranscribeRequest(config=changed.to_config()))
        self._input = changed
        await self._link.tell(self.session_event("session.updated"))

    async def _connect(self) -> None:
        if not self._link.is_calling:
            backend = self._link.backends.find_hearing(self._input.transcription.model)
            self._called = backend.model.name
            await self._link.call(backend, self._input.to_config(), self._relay)

    async def _relay(self, piece: TranscribeResponse) -> None:
        for event in self._events(piece, f"item_{self._id}{piece.utterance}"):
            await self._link.tell(event)

    def _events(self, piece: TranscribeResponse, item: str) -> list[Json]:
        milliseconds = round(1000 * piece.position_seconds)
        match piece.event:
            case wire.UTTERANCE_EVENT_SPEECH_STARTED:
                return [
                    _event("input_audio_buffer.speech_started", item_id=item, audio_start_ms=milliseconds)
                ]
            case wire.UTTERANCE_EVENT_SPEECH_STOPPED:
                return [_event("input_audio_buffer.speech_stopped", item_id=item, audio_end_ms=milliseconds)]
            case wire.UTTERANCE_EVENT_CLEARED:
                return [_event("input_audio_buffer.cleared")]
            case wire.UTTERANCE_EVENT_COMMITTED:
                previous, self._last_item = self._last_item, item
                message = {"id": item, "object": "realtime.item", "type": "message", "role": "user"}
                added = message | {"status": "completed", "content": [{"type": "input_audio"}]}
                return [
                    _event("input_audio_buffer.committed", item_id=item, previous_item_id=previous),
                    _event("conversation.item.added", item=added, previous_item_id=previous),
                ]
        if item != self._writing:
            self._writing, self._transcript = item, ""
        self._transcript = (self._transcript + piece.text)[-MAX_TRANSCRIPT_LENGTH:]
        place = {"item_id": item, "content_index": 0}
        if piece.HasField("summary"):
            usage = {"type": "duration", "seconds": piece.summary.duration_seconds}
            return [_event(f"{_TRANSCRIPTION}.completed", **place, transcript=self._transcript, usage=usage)]
        return [_event(f"{_TRANSCRIPTION}.delta", **place, delta=piece.text)] if piece.text else []


def _event(kind: str, **fields: object) -> Json:
    return {"type": kind, "event_id": f"event_{secrets.token_hex(10)}", **fields}
