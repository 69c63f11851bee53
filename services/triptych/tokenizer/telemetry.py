"""Each request's tracing span and metrics, under the names of OpenTelemetry's GenAI conventions and vLLM."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import Span, StatusCode
from prometheus_client import Counter, Histogram

from triptych.core.request_ids import request_id
from triptych.telemetry.metrics import LATENCY_BUCKETS
from triptych.telemetry.request_log import current_record
from triptych.telemetry.traces import span
from triptych.tokenizer.request_stats import request_stats
from triptych.v1.inference_pb2 import FinishReason, GenerateResponse, SamplingParams, Usage
from triptych.v1.pooling_pb2 import PoolingUsage
from triptych.v1.timings_pb2 import Timings
from triptych.v1.transcription_pb2 import TranscribeResponse

_TRACED_SAMPLING_PARAMS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "presence_penalty",
    "frequency_penalty",
)
_OPERATION_LABEL = "gen_ai_operation_name"

_PROMPT_TOKENS = Counter("vllm:prompt_tokens", "Tokens of prompts.")
_GENERATION_TOKENS = Counter("vllm:generation_tokens", "Tokens generated.")
_REQUEST_SUCCESS = Counter("vllm:request_success", "Choices and utterances finished.", ["finished_reason"])
_TIME_TO_FIRST_TOKEN = Histogram(
    "vllm:time_to_first_token_seconds", "From a request to its first token.", buckets=LATENCY_BUCKETS
)
_E2E_LATENCY = Histogram(
    "vllm:e2e_request_latency_seconds", "From a request to its end.", buckets=LATENCY_BUCKETS
)
_AUDIO_SECONDS = Counter("triptych_audio_seconds", "Audio transcribed.")
_GEN_AI_DURATION = Histogram(
    "gen_ai_server_request_duration_seconds",
    "From a request to its end.",
    [_OPERATION_LABEL, "error_type"],
    buckets=LATENCY_BUCKETS,
)
_GEN_AI_TIME_TO_FIRST_TOKEN = Histogram(
    "gen_ai_server_time_to_first_token_seconds",
    "From a request to its first token.",
    [_OPERATION_LABEL],
    buckets=LATENCY_BUCKETS,
)
_GEN_AI_TIME_PER_OUTPUT_TOKEN = Histogram(
    "gen_ai_server_time_per_output_token_seconds",
    "The mean after the first token.",
    [_OPERATION_LABEL],
    buckets=LATENCY_BUCKETS,
)


class RequestTelemetry:
    """Counts one request's tokens and times, and reports them to its span and to Prometheus."""

    def __init__(self, operation: str, request_span: Span, records_latency: bool) -> None:
        self._operation = operation
        self._span = request_span
        self._records_latency = records_latency
        self._arrival_time = time.monotonic()
        self._first_token_time = 0.0
        self._usage = Usage()
        self._finish_reasons: list[str] = []
        self._record = current_record()

    def timings(self) -> Timings:
        """Returns where the request's time has gone so far."""
        fields: dict[str, Any] = self._record.timeline.seconds() | self._record.encoder_counts()
        return Timings(**fields)

    def record_sampling_params(self, sampling: SamplingParams) -> None:
        """Adds the sampling parameters that the caller set to the span."""
        for field, value in sampling.ListFields():
            if field.name in _TRACED_SAMPLING_PARAMS:
                self._span.set_attribute(f"gen_ai.request.{field.name}", value)

    def record_generation(self, response: GenerateResponse) -> None:
        """Counts one response of Generate, and adds the timings to the first and to a choice's last."""
        if response.finish_reason or not self._usage.prompt_tokens:
            response.timings.CopyFrom(self.timings())
        self._count_tokens(
            num_prompt_tokens=response.usage.prompt_tokens - self._usage.prompt_tokens,
            num_output_tokens=len(response.token_ids),
        )
        self._usage.cached_tokens = response.usage.cached_tokens
        if response.finish_reason:
            reason = FinishReason.Name(response.finish_reason).removeprefix("FINISH_REASON_").lower()
            self._finish_reasons.append(reason)
            _REQUEST_SUCCESS.labels(reason).inc()

    def record_transcription(self, response: TranscribeResponse) -> None:
        """Counts one response of a Transcribe call."""
        self._count_tokens(
            num_prompt_tokens=response.summary.prompt_tokens, num_output_tokens=len(response.token_ids)
        )
        if response.HasField("summary"):
            self._finish_reasons = ["stop"]
            _REQUEST_SUCCESS.labels("stop").inc()
            _AUDIO_SECONDS.inc(response.summary.duration_seconds)
            if self._records_latency:
                response.timings.CopyFrom(self.timings())

    def record_prompt(self, num_tokens: int) -> None:
        """Notes the length of a prompt for the log, in case the request ends before it is computed."""
        self._record.counts["prompt_tokens"] = num_tokens

    def record_pooling(self, usage: PoolingUsage) -> None:
        """Counts a finished Embed or Score call."""
        self._count_tokens(num_prompt_tokens=usage.prompt_tokens, num_output_tokens=0)
        self._usage.cached_tokens = usage.cached_tokens
        _REQUEST_SUCCESS.labels("stop").inc()

    def finish(self, error_type: str) -> None:
        """Reports the request's totals and latency. `error_type` is "" if the request succeeded."""
        now = time.monotonic()
        self._record.counts = {
            "prompt_tokens": self._usage.prompt_tokens or self._record.counts.get("prompt_tokens", 0),
            "cached_tokens": self._usage.cached_tokens,
            "output_tokens": self._usage.completion_tokens,
        }
        self._span.set_attributes(
            {
                "gen_ai.response.finish_reasons": self._finish_reasons,
                "gen_ai.usage.input_tokens": self._usage.prompt_tokens,
                "gen_ai.usage.output_tokens": self._usage.completion_tokens,
                "gen_ai.usage.cache_read.input_tokens": self._usage.cached_tokens,
            }
        )
        if error_type:
            self._span.set_status(StatusCode.ERROR)
            self._span.set_attribute("error.type", error_type)
        if not self._records_latency:
            return
        _GEN_AI_DURATION.labels(self._operation, error_type).observe(now - self._arrival_time)
        if error_type:
            return
        _E2E_LATENCY.observe(now - self._arrival_time)
        tokens_per_choice = self._usage.completion_tokens / max(len(self._finish_reasons), 1)
        if tokens_per_choice > 1:
            seconds_per_token = (now - self._first_token_time) / (tokens_per_choice - 1)
            _GEN_AI_TIME_PER_OUTPUT_TOKEN.labels(self._operation).observe(seconds_per_token)

    def _count_tokens(self, *, num_prompt_tokens: int, num_output_tokens: int) -> None:
        if num_output_tokens and not self._first_token_time and self._records_latency:
            self._first_token_time = time.monotonic()
            seconds = self._first_token_time - self._arrival_time
            _TIME_TO_FIRST_TOKEN.observe(seconds)
            _GEN_AI_TIME_TO_FIRST_TOKEN.labels(self._operation).observe(seconds)
        self._usage.prompt_tokens += num_prompt_tokens
        self._usage.completion_tokens += num_output_tokens
        _PROMPT_TOKENS.inc(num_prompt_tokens)
        _GENERATION_TOKENS.inc(num_output_tokens)
        request_stats.num_prompt_tokens += num_prompt_tokens
        request_stats.num_output_tokens += num_output_tokens


@contextmanager
def track_request(operation: str, model: str, *, records_latency: bool = True) -> Iterator[RequestTelemetry]:
    """Opens a request's span for the length of the block, and reports how the request ended.

    A live session has no latency and no limit on its waits, since it lasts as long as its speaker goes on.
    """
    with span(f"{operation} {model}") as request_span:
        request_span.set_attributes(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "triptych",
                "gen_ai.request.model": model,
                "gen_ai.response.model": model,
                "gen_ai.response.id": request_id.get(),
            }
        )
        telemetry = RequestTelemetry(operation, request_span, records_latency)
        # A cancellation is not an Exception, so it leaves this value in place.
        error_type = "Cancelled"
        timeline = current_record().timeline
        if not records_latency:
            timeline.limit_queue_time(None)
        request_stats.is_live_by_timeline[timeline] = not records_latency
        try:
            yield telemetry
            error_type = ""
        except Exception as error:
            error_type = type(error).__name__
            raise
        finally:
            del request_stats.is_live_by_timeline[timeline]
            telemetry.finish(error_type)
