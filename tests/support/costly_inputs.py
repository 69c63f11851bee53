"""The most costly inputs that each limit allows, and those just past it, for every way into the server.

benchmarks/isolation.py and tests/e2e/test_isolation.py both run this table, with the default limits.
"""

import base64
import functools
import io
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import soundfile
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from PIL import Image
from websockets.frames import Opcode

from support import audio_files, image_files, pdf_files, video_files
from support.chat_api import file_part, image_part, user, video_part
from support.raw_calls import GrpcCall, HttpCall, WebSocketCall, event_frame, frame
from triptych.core import limits
from triptych.core.settings import Settings
from triptych.core.sizes import KIB, MIB
from triptych.v1 import content_pb2
from triptych.v1.inference_pb2 import EncodeRequest, GenerateRequest, GetModelRequest
from triptych.v1.tokenizer_pb2 import DetokenizeRequest, TokenizeRequest
from triptych.v1.transcription_pb2 import UTTERANCE_ACTION_COMMIT, TranscribeRequest

CHAT = "POST /v1/chat/completions"
COMPLETIONS = "POST /v1/completions"
RESPONSES = "POST /v1/responses"
MESSAGES = "POST /v1/messages"
COUNT_TOKENS = "POST /v1/messages/count_tokens"
TOKENIZE = "POST /tokenize"
DETOKENIZE = "POST /detokenize"
TRANSCRIPTIONS = "POST /v1/audio/transcriptions"
TRANSLATIONS = "POST /v1/audio/translations"
REALTIME = "WebSocket /v1/realtime"
GENERATE = "triptych.v1.InferenceService/Generate"
TRANSCRIBE = "triptych.v1.InferenceService/Transcribe"
ENCODE = "triptych.v1.InferenceService/Encode"
GET_MODEL = "triptych.v1.InferenceService/GetModel"
GRPC_TOKENIZE = "triptych.v1.TokenizerService/Tokenize"
GRPC_DETOKENIZE = "triptych.v1.TokenizerService/Detokenize"
GET_STATUS = "triptych.internal.v1.StageService/GetStatus"
GET_METRICS = "triptych.internal.v1.StageService/GetMetrics"
HEALTH_CHECK = "grpc.health.v1.Health/Check"
HEALTH_LIST = "grpc.health.v1.Health/List"
HEALTH_WATCH = "grpc.health.v1.Health/Watch"
REFLECTION = "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"

_DEFAULTS = Settings()
_MOST_VALUES = limits.MAX_JSON_VALUES - 100
_LARGEST_SIDE = math.isqrt(_DEFAULTS.max_image_pixels) // 100 * 100
_EMOJI = "🦩"
_FILLER = "the filler"
_HELLO = [user("Hello")]
_SPEECH_MODEL_INDEX = 1
_APPEND = "input_audio_buffer.append"
_PICTURE_OPTIONS = (
    *({"size": {"longest_edge": edge}} for edge in (4096, 2048, 1024, 768, 512)),
    *({"max_pixels": side**2} for side in (3584, 2048, 1024)),
    {"do_pan_and_scan": True},
)
"""The options that make the families' pictures cost more."""


@dataclass(frozen=True)
class Row:
    """One costly input. `build` takes a `Deployment`, and returns calls that are sent at the same time."""

    name: str
    endpoint: str
    build: Callable
    refusal: str | None
    """A pattern that the server's refusal matches, or None if the input must be accepted. Success is ""."""
    hangs_up: bool
    """Whether the client leaves after a few seconds, rather than wait for the answer."""


ROWS = []


def row(endpoint, name, *, refusal=None, hangs_up=False, copies=1):
    """Adds a row. The decorated function takes the endpoint and a `Deployment`, and returns one call."""

    def add(make_call):
        def build(deployment):
            return [make_call(endpoint, deployment) for _ in range(copies)]

        ROWS.append(Row(name, endpoint, build, refusal, hangs_up))
        return make_call

    return add


class Deployment:
    """The facts about a running server's models on which the costliest inputs depend."""

    def __init__(self, server, vision_model, speech_model, max_request_bytes):
        self.vision_model = vision_model
        self.speech_model = speech_model
        self.models = (vision_model, speech_model)
        self.fill_bytes = max_request_bytes - 4 * KIB
        """The bytes that fill a body or a message, with room for the fields around them."""
        self._http = server.http
        self.context_length = self._tokenize(prompt="")["max_model_len"]
        self.vocab_size = self._find_vocab_size()
        runs = self._tokenize(prompt=" " * 999 + "x" + "-" * 999, return_token_strs=True)
        _, self.longest_token = max(zip(map(len, runs["token_strs"]), runs["tokens"], strict=True))
        self.longest_token_text = self._detokenize(self.longest_token).json()["prompt"]
        self.picture_options = max(_PICTURE_OPTIONS, key=self._picture_tokens)

    def _tokenize(self, **body):
        return self._http.post("/tokenize", json=body).json()

    def _detokenize(self, token_id):
        return self._http.post("/detokenize", json={"tokens": [token_id]})

    def _find_vocab_size(self):
        low, high = 0, 2**20
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._detokenize(middle).is_success else (low, middle)
        return high

    def _picture_tokens(self, options):
        """Returns a large picture's tokens with these options, or 0 if the model cannot take it."""
        messages = [user(image_part(_phone_photo(), "auto"))]
        count = self._tokenize(messages=messages, mm_processor_kwargs=options).get("count", 0)
        return count if count < self.context_length - 100 else 0


def _post(endpoint, body, filler=()):
    """Returns a JSON request, with the bytes of `filler` in place of the text `_FILLER`."""
    before, _, after = json.dumps(body, ensure_ascii=False).encode().partition(_FILLER.encode())
    return HttpCall(endpoint, [before, *filler, after])


def _chat(endpoint, filler=(), **fields):
    return _post(endpoint, {"messages": _HELLO, "max_tokens": 1} | fields, filler)


def _repeated(unit, num_bytes):
    """Returns pieces that repeat `unit` for nearly `num_bytes`, and share their memory."""
    num_units = num_bytes // len(unit)
    units_per_piece = max(MIB // len(unit), 1)
    num_pieces, num_left = divmod(num_units, units_per_piece)
    return [unit * units_per_piece] * num_pieces + [unit * num_left]


def _unique(file):
    """Returns a picture's file with bytes after its end, so that no cache has it."""
    return file + os.urandom(8)


def _unique_words(count):
    return f"{int.from_bytes(os.urandom(3))}" + " word" * count


@functools.cache
def _palette_png(side=_LARGEST_SIDE):
    image = Image.new("P", (side, side))
    image.putpalette([255, 0, 0, 0, 0, 255])
    return image_files.saved(image, transparency=0, bits=1)


@functools.cache
def _phone_photo():
    return image_files.saved(image_files.noise_image(0, (252, 189)).resize((4032, 3024)), "JPEG")


@functools.cache
def _bitmap(num_bytes):
    side = math.isqrt(num_bytes // 3) // 4 * 4 - 4
    return image_files.saved(Image.new("RGB", (side, side), "teal"), "BMP")


@functools.cache
def _silent_flac(seconds):
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", samplerate=8000, channels=1, format="FLAC") as output:
        for _ in range(int(seconds) // 60):
            output.write(np.zeros(60 * 8000, np.int16))
    return file.getvalue()


@functools.cache
def _sound(seconds=10):
    """Returns 16-bit samples that never pause."""
    return audio_files.pcm(audio_files.warble(0, seconds))


def _endless_wav(num_bytes):
    """Returns the pieces of a WAV file of 48 kHz whose header gives no length."""
    header = bytearray(audio_files.saved(np.zeros(0, np.int16), 48_000))
    header[4:8] = header[40:44] = b"\xff" * 4
    return [bytes(header), *_repeated(_sound(), num_bytes - len(header))]


def _wide_schema(num_chars=limits.MAX_JSON_FIELD_LENGTH):
    properties = {f"p{index:06}": {"type": "string"} for index in range(num_chars // 29)}
    return {"type": "object", "properties": properties}


def _form(endpoint, deployment, file_pieces, fields=()):
    pieces = []
    for name, value in (("model", deployment.speech_model), *fields):
        pieces += [f'--cut\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'.encode()]
    pieces += [b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n']
    return HttpCall(
        endpoint, [*pieces, *file_pieces, b"\r\n--cut--\r\n"], "multipart/form-data; boundary=cut"
    )


# JSON bodies. All four routes read theirs in the same way.


@row(CHAT, "body-too-large", refusal="--max-request-bytes")
def _(endpoint, deployment):
    return _chat(endpoint, _repeated(b"a", deployment.fill_bytes + MIB), user=_FILLER)


@row(CHAT, "ignored-escapes")
def _(endpoint, deployment):
    return _chat(endpoint, _repeated(rb"\n", deployment.fill_bytes), user=_FILLER)


@row(CHAT, "ignored-wide-text", refusal="32 MiB of text")
def _(endpoint, deployment):
    # One emoji makes Python keep four bytes for every character.
    return _chat(endpoint, _repeated(b"a", deployment.fill_bytes), user=_EMOJI + _FILLER)


@row(CHAT, "most-values", copies=4)
def _(endpoint, _):
    return _chat(endpoint, metadata=[2.2250738585072011e-308] * (_MOST_VALUES // 2) + [{}] * 120_000)


@row(CHAT, "too-many-values", refusal="500,000 values")
def _(endpoint, deployment):
    return HttpCall(endpoint, [b"[", *_repeated(b"{},", deployment.fill_bytes)])


@row(CHAT, "long-numbers", refusal="digits")
def _(endpoint, deployment):
    return HttpCall(endpoint, [b"[", *_repeated(b"9" * 4300 + b",", deployment.fill_bytes), b"0]"])


@row(CHAT, "closing-brackets", refusal="not JSON")
def _(endpoint, deployment):
    return HttpCall(endpoint, _repeated(b"]", deployment.fill_bytes))


@row(CHAT, "one-byte-chunks", refusal="not JSON")
def _(endpoint, _):
    return HttpCall(endpoint, [*_repeated(b"1\r\n \r\n", MIB), b"0\r\n\r\n"], is_chunked=True)


@row(CHAT, "unknown-fields", refusal="256 fields")
def _(endpoint, _):
    return _chat(endpoint, **dict.fromkeys(map(str, range(_MOST_VALUES))))


# Chat.


@row(CHAT, "bad-logit-bias", refusal="logit_bias")
def _(endpoint, _):
    return _chat(endpoint, logit_bias={f"k{index}": "x" for index in range(400_000)})


@row(CHAT, "largest-logit-bias", hangs_up=True)
def _(endpoint, deployment):
    num_choices = min(limits.MAX_SAMPLING_ENTRIES // deployment.vocab_size, limits.MAX_CHOICES)
    logit_bias = dict.fromkeys(range(deployment.vocab_size), 1)
    return _chat(endpoint, logit_bias=logit_bias, n=num_choices, max_tokens=1000, ignore_eos=True)


@row(CHAT, "too-large-logit-bias", refusal="times the 128 choices")
def _(endpoint, deployment):
    return _chat(endpoint, logit_bias=dict.fromkeys(range(deployment.vocab_size), 1), n=limits.MAX_CHOICES)


@row(CHAT, "too-many-messages", refusal="limit of 16384")
def _(endpoint, _):
    return _chat(endpoint, messages=[{"role": "user", "content": "Hi"}] * 150_000)


@row(CHAT, "most-messages", refusal="context")
def _(endpoint, _):
    return _chat(endpoint, messages=[user("Hi", "there")] * limits.MAX_MESSAGES)


@row(CHAT, "too-many-parts", refusal="limit of 32768 parts")
def _(endpoint, _):
    return _chat(endpoint, messages=[{"role": "user", "content": ["a"] * _MOST_VALUES}])


@row(CHAT, "too-much-text", refusal="32 MiB of text")
def _(endpoint, deployment):
    return _chat(endpoint, _repeated(b"word ", deployment.fill_bytes), messages=[user(_FILLER)])


@row(CHAT, "most-text", refusal="context")
def _(endpoint, _):
    return _chat(
        endpoint, _repeated(b"word ", limits.MAX_TEXT_BYTES - KIB), messages=[user(_EMOJI + _FILLER)]
    )


@row(CHAT, "most-emoji", refusal="context", copies=4)
def _(endpoint, deployment):
    # A prompt of so few characters could fit the context, so it takes tokenizing to refuse it.
    num_chars = len(deployment.longest_token_text) * (deployment.context_length - 100)
    return _chat(endpoint, messages=[user(_EMOJI * num_chars)])


@row(CHAT, "longest-prompt", hangs_up=True)
def _(endpoint, deployment):
    return _chat(endpoint, messages=[user(_unique_words(deployment.context_length - 100))])


@row(CHAT, "most-choices", hangs_up=True)
def _(endpoint, deployment):
    return _longest_answers(endpoint, deployment, stream=False)


@row(CHAT, "most-choices-streamed", hangs_up=True)
def _(endpoint, deployment):
    return _longest_answers(endpoint, deployment, stream=True)


def _longest_answers(endpoint, deployment, stream):
    return _chat(
        endpoint,
        n=limits.MAX_CHOICES,
        max_tokens=deployment.context_length - 100,
        ignore_eos=True,
        temperature=1,
        top_p=0.99,
        logprobs=True,
        top_logprobs=limits.MAX_LOGPROBS,
        stop=[f"{index:~>{limits.MAX_STOP_LENGTH}}" for index in range(limits.MAX_STOP_STRINGS)],
        stream=stream,
    )


@row(CHAT, "largest-schema", refusal="^400|^$", hangs_up=True)
def _(endpoint, _):
    return _chat(endpoint, structured_outputs={"json": _wide_schema()}, max_tokens=1000)


@row(CHAT, "slowest-pattern", refusal="^400|^$", hangs_up=True)
def _(endpoint, _):
    schema = {"type": "string", "pattern": "^(.*a.{200}){50}$", "minLength": 20_000}
    return _chat(endpoint, structured_outputs={"json": schema}, max_tokens=1000)


@row(CHAT, "largest-tools", refusal="context")
def _(endpoint, _):
    schema = _wide_schema(_MOST_VALUES // limits.MAX_TOOLS * 14)
    functions = [{"name": f"f{index}", "parameters": schema} for index in range(limits.MAX_TOOLS)]
    return _chat(endpoint, tools=[{"function": function} for function in functions], tool_choice="required")


@row(CHAT, "palette-pictures", hangs_up=True, copies=3)
def _(endpoint, _):
    num_pictures = _DEFAULTS.request_pixel_limit // _LARGEST_SIDE**2
    return _chat(
        endpoint, messages=[user(*(image_part(_unique(_palette_png())) for _ in range(num_pictures)))]
    )


@row(CHAT, "too-many-pixels", refusal="--max-request-pixels", copies=3)
def _(endpoint, _):
    num_pictures = _DEFAULTS.request_pixel_limit // _LARGEST_SIDE**2 + 1
    return _chat(
        endpoint, messages=[user(*(image_part(_unique(_palette_png())) for _ in range(num_pictures)))]
    )


@row(CHAT, "most-pictures", hangs_up=True)
def _(endpoint, deployment):
    num_that_fit = deployment.fill_bytes // (len(base64.b64encode(_phone_photo())) + KIB)
    num_pictures = min(_DEFAULTS.media_limit("image"), num_that_fit)
    parts = [image_part(_unique(_phone_photo())) for _ in range(num_pictures)]
    return _chat(endpoint, messages=[user(*parts)])


@row(CHAT, "largest-picture-options", hangs_up=True)
def _(endpoint, deployment):
    messages = [user(image_part(_unique(_phone_photo()), "auto"))]
    return _chat(endpoint, messages=messages, mm_processor_kwargs=deployment.picture_options)


@functools.cache
def _base64_bitmap(num_bytes):
    return base64.b64encode(_bitmap(num_bytes // 4 * 3))


@row(CHAT, "largest-picture-files", copies=3)
def _(endpoint, deployment):
    part = {"type": "image_url", "image_url": {"url": f"data:;base64,{_FILLER}", "detail": "low"}}
    return _chat(endpoint, [_base64_bitmap(deployment.fill_bytes)], messages=[user(_EMOJI, part)])


@row(CHAT, "largest-video-frames", hangs_up=True)
def _(endpoint, _):
    frames = [Image.new("RGB", (7680, 4320), tuple(os.urandom(3)))] * 4
    return _chat(
        endpoint, messages=[user(video_part(video_files.encode(frames, options={"preset": "ultrafast"})))]
    )


@row(CHAT, "largest-damaged-videos", refusal="not a video", copies=3)
def _(endpoint, deployment):
    part = {"type": "video_url", "video_url": {"url": f"data:;base64,{_FILLER}"}}
    return _chat(endpoint, [_base64_bitmap(deployment.fill_bytes)], messages=[user(part)])


@row(CHAT, "most-pages", refusal="pages would fit")
def _(endpoint, _):
    data = pdf_files.of_texts(os.urandom(4).hex(), *["page"] * (limits.MAX_DOCUMENT_PAGES - 1))
    return _chat(endpoint, messages=[user(file_part(data))])


@row(CHAT, "too-many-pages", refusal="limit of 20,000 pages")
def _(endpoint, _):
    return _chat(endpoint, messages=[user(file_part(pdf_files.pdf(*[""] * (limits.MAX_DOCUMENT_PAGES + 1))))])


@row(CHAT, "longest-recording-in-chat", hangs_up=True)
def _(endpoint, deployment):
    data = base64.b64encode(b"".join(_endless_wav(deployment.fill_bytes // 4 * 3)))
    messages = [user({"type": "input_audio", "input_audio": {"data": _FILLER}})]
    return _post(endpoint, {"model": deployment.speech_model, "messages": messages}, [data])


# The other dialects.


@row(RESPONSES, "responses-largest-picture-file")
def _(endpoint, deployment):
    part = {"type": "input_image", "image_url": f"data:;base64,{_FILLER}", "detail": "low"}
    body = {"input": [{"role": "user", "content": [part]}], "max_output_tokens": 1}
    return _post(endpoint, body, [_base64_bitmap(deployment.fill_bytes)])


@row(RESPONSES, "responses-too-many-items", refusal="more than the limit of 32768")
def _(endpoint, _):
    return _post(endpoint, {"input": [{}] * (_MOST_VALUES // 4)})


@row(MESSAGES, "messages-most-blocks", refusal="more parts than the context|maximum context length")
@row(COUNT_TOKENS, "count-tokens-most-blocks", refusal="more parts than the context|maximum context length")
def _(endpoint, _):
    blocks = [{"type": "text", "text": "a"}] * (limits.MAX_MESSAGE_PARTS - 1)
    return _post(endpoint, {"messages": [{"role": "user", "content": blocks}], "max_tokens": 1})


# Embeddings and scores. The deployment's models have neither, so only the reading of a request is measured.


@row("POST /v1/embeddings", "most-inputs", refusal="^400")
def _(endpoint, _):
    return _post(endpoint, {"input": ["a"] * _MOST_VALUES})


@row("POST /score", "most-pairs", refusal="^400")
@row("POST /v1/score", "v1-most-pairs", refusal="^400")
def _(endpoint, _):
    return _post(endpoint, {"text_1": "a", "text_2": ["a"] * _MOST_VALUES})


@row("POST /rerank", "most-documents", refusal="^400")
@row("POST /v1/rerank", "v1-most-documents", refusal="^400")
@row("POST /v2/rerank", "v2-most-documents", refusal="^400")
def _(endpoint, _):
    return _post(endpoint, {"query": "a", "documents": [{"text": "a"}] * (_MOST_VALUES // 4)})


@row("triptych.v1.InferenceService/Embed", "grpc-embed-fields", refusal="500,000 fields")
@row("triptych.v1.InferenceService/Score", "grpc-score-fields", refusal="500,000 fields")
def _(method, deployment):
    return GrpcCall(method, [_unknown_fields(deployment.fill_bytes)])


# Completions, and tokenizing.


@row(COMPLETIONS, "most-prompts", hangs_up=True)
def _(endpoint, deployment):
    prompts = [_unique_words(deployment.context_length - 100) for _ in range(limits.MAX_CHOICES)]
    return _post(endpoint, {"prompt": prompts})


@row(COMPLETIONS, "too-many-prompts", refusal="limit of 128")
def _(endpoint, _):
    return _post(endpoint, {"prompt": ["a"] * _MOST_VALUES})


@row(COMPLETIONS, "largest-echo")
def _(endpoint, deployment):
    prompt = [deployment.longest_token] * 1000
    return _post(endpoint, {"prompt": prompt, "echo": True, "n": limits.MAX_CHOICES, "max_tokens": 1})


@row(TOKENIZE, "million-emoji", refusal="limit of 1048576 tokens")
def _(endpoint, _):
    return _post(endpoint, {"prompt": _EMOJI * 1_000_000, "return_token_strs": True})


@row(TOKENIZE, "most-tokens", copies=2)
def _(endpoint, _):
    return _post(endpoint, {"prompt": "1," * (limits.MAX_TOKENIZE_LENGTH // 2), "return_token_strs": True})


@row(DETOKENIZE, "longest-text")
def _(endpoint, deployment):
    num_tokens = limits.MAX_TEXT_BYTES // len(deployment.longest_token_text)
    return _post(endpoint, {"tokens": [deployment.longest_token] * min(num_tokens, _MOST_VALUES)})


# Audio files.


@row(TRANSCRIPTIONS, "hours-of-silence", hangs_up=True)
def _(endpoint, deployment):
    return _form(endpoint, deployment, [_silent_flac(_DEFAULTS.max_audio_seconds)])


@row(TRANSCRIPTIONS, "too-many-hours", refusal="--max-audio-seconds")
def _(endpoint, deployment):
    return _form(endpoint, deployment, [_silent_flac(_DEFAULTS.max_audio_seconds + 60)])


@row(TRANSCRIPTIONS, "largest-upload", hangs_up=True)
def _(endpoint, deployment):
    return _form(endpoint, deployment, _endless_wav(_DEFAULTS.max_audio_bytes))


@row(TRANSCRIPTIONS, "word-times", hangs_up=True)
def _(endpoint, deployment):
    fields = [("response_format", "verbose_json"), ("timestamp_granularities[]", "word")]
    return _form(endpoint, deployment, _endless_wav(64 * MIB), fields)


@row(TRANSLATIONS, "too-many-form-fields", refusal="Too many fields")
def _(endpoint, deployment):
    fields = [(f"field{index}", _EMOJI + "a" * (MIB - 4)) for index in range(limits.MAX_FORM_FIELDS)]
    return _form(endpoint, deployment, [], fields)


@row(TRANSLATIONS, "false-boundaries", refusal="^400|^$", hangs_up=True)
def _(endpoint, deployment):
    return _form(endpoint, deployment, _repeated(b"\r\n--cut-x", _DEFAULTS.max_audio_bytes))


# Routes that take no input, called many times at once.

for _name, _endpoint in {
    "pages": "GET /",
    "health": "GET /health",
    "ping": "GET /ping",
    "post-ping": "POST /ping",
    "metrics": "GET /metrics",
    "models": "GET /v1/models",
    "version": "GET /version",
    "docs": "GET /docs",
    "docs-redirect": "GET /docs/oauth2-redirect",
    "openapi": "GET /openapi.json",
}.items():
    row(_endpoint, f"many-{_name}", copies=16)(lambda endpoint, _: HttpCall(endpoint))


@row("GET /playground/{name}", "many-page-files", copies=16)
def _(*_):
    return HttpCall("GET /playground/speech.mp3")


@row("GET /v1/models/{model}", "long-model-name", refusal="not served", copies=16)
def _(*_):
    return HttpCall("GET /v1/models/" + "%41" * 4000)


# WebSockets.


def _openai_session(deployment, **settings):
    settings["transcription"] = {"model": deployment.speech_model}
    return event_frame("session.update", session={"audio": {"input": settings}})


def _largest_append():
    audio = b"".join(_repeated(_sound(), (limits.MAX_WEBSOCKET_MESSAGE_BYTES - KIB) // 4 * 3))
    return event_frame(_APPEND, audio=base64.b64encode(audio).decode())


@row(REALTIME, "openai-largest-messages", hangs_up=True)
def _(_, deployment):
    return WebSocketCall(
        [_openai_session(deployment, format={"type": "audio/pcmu"}), *[_largest_append()] * 8]
    )


@row(REALTIME, "vllm-largest-messages", hangs_up=True)
def _(_, deployment):
    update = event_frame("session.update", model=deployment.speech_model)
    return WebSocketCall([update, *[_largest_append()] * 8])


@row(REALTIME, "openai-many-commits", hangs_up=True)
def _(_, deployment):
    append = event_frame(_APPEND, audio=base64.b64encode(_sound()[:9600]).decode())
    utterance = append + event_frame("input_audio_buffer.commit")
    return WebSocketCall([_openai_session(deployment, turn_detection=None), *[utterance] * 5000])


@row(REALTIME, "vllm-many-updates", hangs_up=True)
def _(_, deployment):
    return WebSocketCall([event_frame("session.update", model=deployment.speech_model) * 50_000])


@row(REALTIME, "many-bad-events", refusal="JSON object|^$", hangs_up=True)
def _(*_):
    return WebSocketCall([frame(b"0") * 500_000])


@row(REALTIME, "empty-fragments", refusal="not JSON")
def _(*_):
    fragments = _repeated(frame(b"", Opcode.CONT, fin=False), 2 * MIB)
    return WebSocketCall([frame(b"", fin=False), *fragments, frame(b"", Opcode.CONT)])


@row(REALTIME, "event-with-most-values", refusal="256 fields")
def _(*_):
    return WebSocketCall([event_frame("session.update", session=dict.fromkeys(range(_MOST_VALUES)))])


@row(REALTIME, "message-too-large", refusal="closed")
def _(*_):
    return WebSocketCall([frame(b" " * (limits.MAX_WEBSOCKET_MESSAGE_BYTES + 1))])


# gRPC.


def _message(*parts):
    return content_pb2.Message(role="user", content=parts)


def _unknown_fields(num_bytes):
    """Returns a message that repeats an empty field of the number 15."""
    return b"\x7a\x00" * (num_bytes // 2)


@row(GENERATE, "grpc-empty-messages", refusal="500,000 fields")
def _(method, deployment):
    return GrpcCall(
        method, [GenerateRequest(messages=[{}]).SerializeToString() * (deployment.fill_bytes // 2)]
    )


@row(GENERATE, "grpc-most-fields", refusal="limit of 16384", copies=2)
def _(method, _):
    return GrpcCall(method, [GenerateRequest(messages=[{}]).SerializeToString() * _MOST_VALUES])


@row(GENERATE, "grpc-too-much-text", refusal="32 MiB of text")
def _(method, deployment):
    return GrpcCall(
        method, [GenerateRequest(messages=[_message({"text": _EMOJI + "a" * deployment.fill_bytes})])]
    )


@row(GENERATE, "grpc-message-too-large", refusal="RESOURCE_EXHAUSTED")
def _(method, deployment):
    return GrpcCall(method, [bytes(deployment.fill_bytes + MIB)])


@row(GENERATE, "grpc-most-choices", hangs_up=True)
def _(method, deployment):
    sampling = {"n": limits.MAX_CHOICES, "logprobs": limits.MAX_LOGPROBS, "ignore_eos": True}
    prompt = {"text": _unique_words(deployment.context_length // 2)}
    return GrpcCall(method, [GenerateRequest(prompt=prompt, sampling=sampling)])


@row(ENCODE, "grpc-palette-pictures", hangs_up=True, copies=12)
def _(method, _):
    return GrpcCall(method, [EncodeRequest(image={"data": _unique(_palette_png())})])


@row(ENCODE, "grpc-largest-picture-files", copies=3)
def _(method, deployment):
    return GrpcCall(
        method, [EncodeRequest(image={"data": _bitmap(deployment.fill_bytes), "detail": "IMAGE_DETAIL_LOW"})]
    )


@row(TRANSCRIBE, "grpc-largest-file-messages", hangs_up=True)
def _(method, deployment):
    file = TranscribeRequest(audio=b"".join(_endless_wav(deployment.fill_bytes)))
    return GrpcCall(method, [TranscribeRequest(config={}), file], _SPEECH_MODEL_INDEX)


@row(TRANSCRIBE, "grpc-largest-live-messages", hangs_up=True)
def _(method, deployment):
    config = TranscribeRequest(config={"live": {"sample_rate": 8000}})
    samples = TranscribeRequest(
        audio=b"".join(_repeated(_sound(), deployment.fill_bytes))
    ).SerializeToString()
    return GrpcCall(method, [config, samples, samples], _SPEECH_MODEL_INDEX)


@row(TRANSCRIBE, "grpc-many-commits", hangs_up=True)
def _(method, _):
    config = TranscribeRequest(config={"live": {"sample_rate": 16_000}})
    utterance = [TranscribeRequest(audio=_sound()[:6400]), TranscribeRequest(action=UTTERANCE_ACTION_COMMIT)]
    return GrpcCall(method, [config, *utterance * 5000], _SPEECH_MODEL_INDEX)


@row(GRPC_TOKENIZE, "grpc-million-emoji", refusal="limit of 1048576 tokens")
def _(method, _):
    return GrpcCall(method, [TokenizeRequest(prompt={"text": _EMOJI * 1_000_000}, return_token_strs=True)])


@row(GRPC_DETOKENIZE, "grpc-most-token-ids")
def _(method, _):
    return GrpcCall(method, [DetokenizeRequest(token_ids=[1000] * limits.MAX_TOKENIZE_LENGTH)])


@row(GRPC_DETOKENIZE, "grpc-too-many-token-ids", refusal="limit of 1048576")
def _(method, deployment):
    thousand_ids = DetokenizeRequest(token_ids=[1] * 1000).SerializeToString()
    return GrpcCall(method, [b"".join(_repeated(thousand_ids, deployment.fill_bytes))])


@row(GRPC_DETOKENIZE, "grpc-too-long-text", refusal="limit of 32 MiB")
def _(method, deployment):
    return GrpcCall(
        method, [DetokenizeRequest(token_ids=[deployment.longest_token] * limits.MAX_TOKENIZE_LENGTH)]
    )


@row(GET_MODEL, "grpc-long-model-name", refusal="too large")
def _(method, _):
    return GrpcCall(method, [GetModelRequest(model=_EMOJI + "a" * (limits.MAX_TEXT_BYTES - 4))])


@row(GET_STATUS, "grpc-status-fields", refusal="too large")
@row(GET_METRICS, "grpc-metrics-fields", refusal="too large")
@row(HEALTH_LIST, "grpc-health-list-fields", refusal="too large")
@row(HEALTH_CHECK, "grpc-health-fields", refusal="too large")
def _(method, deployment):
    return GrpcCall(method, [_unknown_fields(deployment.fill_bytes)])


@row(HEALTH_WATCH, "grpc-watch-long-name", refusal="too large")
def _(method, deployment):
    return GrpcCall(method, [HealthCheckRequest(service="a" * deployment.fill_bytes)])


@row(REFLECTION, "grpc-reflection-long-name", refusal="too large")
def _(method, deployment):
    return GrpcCall(method, [ServerReflectionRequest(file_containing_symbol="a" * deployment.fill_bytes)])
