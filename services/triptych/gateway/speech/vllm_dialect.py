"""vLLM's realtime events: 16 kHz audio, and one transcript up to the commit that is final."""

from triptych.core.errors import RequestError, invalid
from triptych.gateway.errors import envelope
from triptych.gateway.speech.link import MAX_TRANSCRIPT_LENGTH, Json, Link, audio_of
from triptych.v1 import transcription_pb2 as wire
from triptych.v1.transcription_pb2 import TranscribeRequest, TranscribeResponse

_SAMPLE_RATE = 16_000


def is_spoken_in(event: Json) -> bool:
    return "final" in event or (
        event.get("type") == "session.update" and "model" in event and "session" not in event
    )


class VllmDialect:
    def __init__(self, link: Link, model: str | None) -> None:
        self._link, self._model, self._language = link, model, ""
        self._text, self._utterance = "", 0
        self._prompt_tokens = self._completion_tokens = 0

    def error(self, error: RequestError, cause: Json) -> Json:
        return {
            "type": "error",
            "error": error.message,
            "code": envelope(error)["error"]["code"] or "invalid_event",
        }

    async def handle(self, event: Json) -> None:
        match event.get("type"):
            case "session.update":
                if "session" in event:
                    raise invalid("session", "this connection has begun in vLLM's dialect, which has none")
                model, language = event.get("model") or self._model, event.get("language") or ""
                if not (isinstance(model, str | None) and isinstance(language, str) and language.isascii()):
                    raise invalid("session.update", "the model and the language must be names")
                await self._link.check(self._link.backends.find_hearing(model), _config(language))
                self._model, self._language = model, language
            case "input_audio_buffer.append":
                audio = audio_of(event)
                await self._connect()
                await self._link.send_audio(audio)
            case "input_audio_buffer.commit":
                await self._connect()
                if event.get("final"):
                    await self._finish()
            case other:
                raise invalid("type", f"{other!r:.80} is not a known event")

    async def _connect(self) -> None:
        if not self._link.is_calling:
            backend, config = self._link.backends.find_hearing(self._model), _config(self._language)
            if not backend.model.streams_audio:
                # Or no text would come before the end.
                config.live.pause_detection.SetInParent()
            self._text, self._utterance, self._prompt_tokens, self._completion_tokens = "", 0, 0, 0
            await self._link.call(backend, config, self._relay)

    async def _finish(self) -> None:
        await self._link.send(TranscribeRequest(action=wire.UTTERANCE_ACTION_COMMIT))
        await self._link.finish()
        usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._completion_tokens}
        usage["total_tokens"] = sum(usage.values())
        await self._link.tell({"type": "transcription.done", "text": self._text, "usage": usage})

    async def _relay(self, piece: TranscribeResponse) -> None:
        self._prompt_tokens += piece.summary.prompt_tokens
        self._completion_tokens += piece.summary.completion_tokens
        if piece.text:
            delta = f" {piece.text}" if self._text and piece.utterance != self._utterance else piece.text
            self._text, self._utterance = (self._text + delta)[-MAX_TRANSCRIPT_LENGTH:], piece.utterance
            await self._link.tell({"type": "transcription.delta", "delta": delta})


def _config(language: str) -> wire.TranscriptionConfig:
    return wire.TranscriptionConfig(language=language, live=wire.LiveAudio(sample_rate=_SAMPLE_RATE))
