"""A request's span and metrics, under OpenTelemetry's GenAI names and vLLM's."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Span, StatusCode
from prometheus_client import Counter, Histogram

from triptych.core.request_ids import request_id
from triptych.telemetry.metrics import SECONDS
from triptych.telemetry.traces import span
from triptych.v1.inference_pb2 import FinishReason, GenerateResponse, SamplingParams, Usage
from triptych.v1.transcription_pb2 import TranscribeResponse

_TRACED_SAMPLING = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "presence_penalty",
    "frequency_penalty",
)
_OPERATION = ["gen_ai_operation_name"]

_PROMPT_TOKENS = Counter("vllm:prompt_tokens", "Tokens of prompts.")
_GENERATED_TOKENS = Counter("vllm:generation_tokens", "Tokens generated.")
_SUCCESSES = Counter("vllm:request_success", "Choices and utterances finished.", ["finished_reason"])
_FIRST_TOKEN = Histogram(
    "vllm:time_to_first_token_seconds", "From a request to its first token.", buckets=SECONDS
)
_LATENCY = Histogram("vllm:e2e_request_latency_seconds", "From a request to its end.", buckets=SECONDS)
_AUDIO_SECONDS = Counter("triptych_audio_seconds", "Audio transcribed.")
_GEN_AI_DURATION = Histogram(
    "gen_ai_server_request_duration_seconds",
    "From a request to its end.",
    [*_OPERATION, "error_type"],
    buckets=SECONDS,
)
_GEN_AI_FIRST_TOKEN = Histogram(
    "gen_ai_server_time_to_first_token_seconds",
    "From a request to its first token.",
    _OPERATION,
    buckets=SECONDS,
)
_GEN_AI_PER_TOKEN = Histogram(
    "gen_ai_server_time_per_output_token_seconds",
    "The mean after the first token.",
    _OPERATION,
    buckets=SECONDS,
)


class Observation:
    def __init__(self, operation: str, recording: Span, is_timed: bool) -> None:
        self._operation, self._span, self._is_timed = operation, recording, is_timed
        self._start, self._first_token = time.monotonic(), 0.0
        self._usage, self._reasons = Usage(), list[str]()

    def asked(self, sampling: SamplingParams) -> None:
        for field, value in sampling.ListFields():
            if field.name in _TRACED_SAMPLING:
                self._span.set_attribute(f"gen_ai.request.{field.name}", value)

    def generated(self, piece: GenerateResponse) -> None:
        self._count(piece.usage.prompt_tokens - self._usage.prompt_tokens, len(piece.token_ids))
        self._usage.cached_tokens = piece.usage.cached_tokens
        if piece.finish_reason:
            self._reasons.append(
                FinishReason.Name(piece.finish_reason).removeprefix("FINISH_REASON_").lower()
            )
            _SUCCESSES.labels(self._reasons[-1]).inc()

    def transcribed(self, piece: TranscribeResponse) -> None:
        self._count(piece.summary.prompt_tokens, len(piece.token_ids))
        if piece.HasField("summary"):
            self._reasons = ["stop"]
            _SUCCESSES.labels("stop").inc()
            _AUDIO_SECONDS.inc(piece.summary.duration_seconds)

    def end(self, error_type: str) -> None:
        usage, now = self._usage, time.monotonic()
        self._span.set_attributes(
            {
                "gen_ai.response.finish_reasons": self._reasons,
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            }
        )
        if error_type:
            self._span.set_status(StatusCode.ERROR)
            self._span.set_attribute("error.type", error_type)
        if self._is_timed:
            _GEN_AI_DURATION.labels(self._operation, error_type).observe(now - self._start)
        if self._is_timed and not error_type:
            _LATENCY.observe(now - self._start)
            if (later := usage.completion_tokens / max(len(self._reasons), 1) - 1) > 0:
                _GEN_AI_PER_TOKEN.labels(self._operation).observe((now - self._first_token) / later)

    def _count(self, prompt_tokens: int, new_tokens: int) -> None:
        if new_tokens and not self._first_token and self._is_timed:
            self._first_token = time.monotonic()
            _FIRST_TOKEN.observe(self._first_token - self._start)
            _GEN_AI_FIRST_TOKEN.labels(self._operation).observe(self._first_token - self._start)
        self._usage.prompt_tokens += prompt_tokens
        self._usage.completion_tokens += new_tokens
        _PROMPT_TOKENS.inc(prompt_tokens)
        _GENERATED_TOKENS.inc(new_tokens)


@contextmanager
def observing(operation: str, model: str, *, is_timed: bool = True) -> Iterator[Observation]:
    """A live stream is not timed, since it lasts as long as its speaker."""
    with span(f"{operation} {model}") as recording:
        recording.set_attributes(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "triptych",
                "gen_ai.request.model": model,
                "gen_ai.response.model": model,
                "gen_ai.response.id": request_id.get(),
            }
        )
        observation, error_type = Observation(operation, recording, is_timed), "Cancelled"
        try:
            yield observation
            error_type = ""
        except Exception as error:
            error_type = type(error).__name__
            raise
        finally:
            observation.end(error_type)
