"""Sets up OpenTelemetry tracing. With no endpoint, spans cost almost nothing and the SDK is not imported."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace

from triptych.core.errors import StartupError
from triptych.core.redaction import REDACTED

tracer = trace.get_tracer("triptych")
_FLUSH_TIMEOUT_SECONDS = 2
_HTTP_TRACES_PATH = "/v1/traces"


def span(name: str) -> AbstractContextManager[trace.Span]:
    """Starts a span that does not record exceptions, because their messages may quote the request."""
    return tracer.start_as_current_span(name, record_exception=False, set_status_on_exception=False)


def record_span(name: str, start_ns: int, end_ns: int) -> None:
    """Adds a span that has already ended to the current trace, if that is being recorded."""
    if trace.get_current_span().is_recording():
        tracer.start_span(name, start_time=start_ns).end(end_ns)


@contextmanager
def tracing(service: str, endpoint: str | None) -> Iterator[None]:
    """Exports spans during the block to `endpoint`, or to where the standard OTEL variables say."""
    has_endpoint = endpoint or _otlp_variable("ENDPOINT")
    if not has_endpoint or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        yield
        return

    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    logging.getLogger("opentelemetry.util.re").addFilter(_redact_header)

    # OTEL_SERVICE_NAME is only a prefix, since the processes that inherit it must still be told apart.
    prefix = os.environ.get("OTEL_SERVICE_NAME") or "triptych"
    resource = Resource.create({"service.name": f"{prefix}-{service}"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_make_exporter(endpoint)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # The flush runs in a daemon thread, so that an unreachable collector cannot hold up the exit.
        flush_thread = threading.Thread(target=provider.shutdown, daemon=True)
        flush_thread.start()
        flush_thread.join(_FLUSH_TIMEOUT_SECONDS)


def _redact_header(record: logging.LogRecord) -> bool:
    """Hides the entry of `OTEL_EXPORTER_OTLP_HEADERS`, often a token, that the SDK logs as malformed."""
    record.args = tuple(REDACTED for _ in record.args or ())
    return True


def _otlp_variable(name: str) -> str | None:
    """Reads a standard OTLP environment variable. The form for traces wins over the general one."""
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _make_exporter(endpoint: str | None) -> Any:
    """Creates the OTLP exporter. Unless a variable names the protocol, the endpoint's path decides it."""
    protocol = _otlp_variable("PROTOCOL")
    if not protocol:
        url = endpoint or _otlp_variable("ENDPOINT") or ""
        protocol = "http/protobuf" if url.rstrip("/").endswith(_HTTP_TRACES_PATH) else "grpc"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter

        # vLLM's users write grpc://HOST:PORT or HOST:PORT, and mean no TLS.
        if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
            endpoint = "http://" + endpoint.removeprefix("grpc://")
        return grpc_exporter.OTLPSpanExporter(endpoint)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter

        if endpoint and not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + _HTTP_TRACES_PATH
        return http_exporter.OTLPSpanExporter(endpoint)
    raise StartupError(f"the OTLP protocol {protocol!r} is not supported; use grpc or http/protobuf")
