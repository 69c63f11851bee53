"""vLLM's realtime events: the audio is 16 kHz PCM, and all of it up to a final commit is one transcript."""

from triptych.core.errors import RequestError, invalid
from triptych.gateway.errors import error_body
from triptych.gateway.protocol import JsonObject
from triptych.gateway.remote_models import RemoteModels
from triptych.gateway.speech.connection import (
    MAX_TRANSCRIPT_LENGTH,
    RealtimeConnection,
    decode_audio,
    validate_config,
)
from triptych.v1.transcription_pb2 import (
    UTTERANCE_ACTION_COMMIT,
    LiveAudio,
    TranscribeRequest,
    TranscribeResponse,
    TranscriptionConfig,
)

_SAMPLE_RATE = 16_000


def is_vllm_event(event: JsonObject) -> bool:
    """Returns whether a client event has a field that only vLLM's protocol has."""
    if "final" in event:
        return True
    return event.get("type") == "session.update" and "model" in event and "session" not in event


class VllmEventHandler:
    """Translates between vLLM's realtime events and live `Transcribe` calls, one call for each transcript."""

    def __init__(self, connection: RealtimeConnection, models: RemoteModels, model_name: str | None) -> None:
        self._connection = connection
        self._models = models
        self._model_name = model_name
        self._language = ""
        self._reset_transcript()

    async def handle_event(self, event: JsonObject) -> None:
        """Acts on one client event, or raises `RequestError`."""
        match event.get("type"):
            case "session.update":
                await self._update_session(event)
            case "input_audio_buffer.append":
                audio = decode_audio(event)
                await self._ensure_call()
                await self._connection.send_audio(audio)
            case "input_audio_buffer.commit":
                await self._ensure_call()
                if event.get("final"):
                    await self._finish_transcript()
            case other:
                raise invalid("type", f"{other!r:.80} is not a known event")

    def error_event(self, error: RequestError, client_event: JsonObject) -> JsonObject:
        """Builds the event that reports an error."""
        code = error_body(error)["error"]["code"] or "invalid_event"
        return {"type": "error", "error": error.message, "code": code}

    async def _update_session(self, event: JsonObject) -> None:
        """Sets the model and the language of the next transcript, if the tokenizer accepts them."""
        if "session" in event:
            raise invalid("session", "this connection has begun in vLLM's protocol, which has none")
        model_name = event.get("model") or self._model_name
        language = event.get("language") or ""
        if not (isinstance(model_name, str | None) and isinstance(language, str) and language.isascii()):
            raise invalid("session.update", "the model and the language must be names")
        await validate_config(self._models.find_audio_model(model_name), _make_config(language))
        self._model_name = model_name
        self._language = language

    async def _ensure_call(self) -> None:
        """Starts a new transcript and its live call, unless one is under way."""
        if self._connection.has_call:
            return
        model = self._models.find_audio_model(self._model_name)
        config = _make_config(self._language)
        if not model.info.streams_audio:
            # Such a model transcribes whole utterances, so without pauses no text would come before the end.
            config.live.pause_detection.SetInParent()
        self._reset_transcript()
        await self._connection.start_call(model, config, self._on_response)

    def _reset_transcript(self) -> None:
        self._transcript = ""
        self._utterance_index = 0
        self._num_prompt_tokens = 0
        self._num_completion_tokens = 0

    async def _finish_transcript(self) -> None:
        """Ends the live call, and sends the whole transcript with its token counts."""
        await self._connection.send_request(TranscribeRequest(action=UTTERANCE_ACTION_COMMIT))
        await self._connection.finish_call()
        usage = {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
        }
        event = {"type": "transcription.done", "text": self._transcript, "usage": usage}
        await self._connection.send_event(event)

    async def _on_response(self, response: TranscribeResponse) -> None:
        """Sends a response's text to the client as a delta. Utterances are joined with a space."""
        self._num_prompt_tokens += response.summary.prompt_tokens
        self._num_completion_tokens += response.summary.completion_tokens
        if not response.text:
            return
        delta = response.text
        if self._transcript and response.utterance != self._utterance_index:
            delta = " " + delta
        self._transcript = (self._transcript + delta)[-MAX_TRANSCRIPT_LENGTH:]
        self._utterance_index = response.utterance
        await self._connection.send_event({"type": "transcription.delta", "delta": delta})


def _make_config(language: str) -> TranscriptionConfig:
    return TranscriptionConfig(language=language, live=LiveAudio(sample_rate=_SAMPLE_RATE))
