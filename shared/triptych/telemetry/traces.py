"""OpenTelemetry tracing. With no endpoint, spans cost next to nothing and the SDK is never imported."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace

from triptych.core.errors import StartupError

tracer = trace.get_tracer("triptych")
_FLUSH_SECONDS = 2


def span(name: str) -> AbstractContextManager[trace.Span]:
    """A span that says nothing of an error, whose message may quote the request."""
    return tracer.start_as_current_span(name, record_exception=False, set_status_on_exception=False)


@contextmanager
def tracing(service: str, endpoint: str | None) -> Iterator[None]:
    """Exports spans to `endpoint`, or to where the standard OTEL variables say, until the block ends."""
    if not (endpoint or _standard("ENDPOINT")) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        yield
        return

    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # Processes that share OTEL_SERVICE_NAME must still be told apart.
    name = f"{os.environ.get('OTEL_SERVICE_NAME') or 'triptych'}-{service}"
    provider = TracerProvider(resource=Resource.create({"service.name": name}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # A dead collector must not hold up the exit.
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _standard(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _exporter(endpoint: str | None) -> Any:
    is_http_path = (endpoint or _standard("ENDPOINT") or "").rstrip("/").endswith("/v1/traces")
    protocol = _standard("PROTOCOL") or ("http/protobuf" if is_http_path else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        # vLLM's users write grpc://HOST:PORT or HOST:PORT, and mean no TLS.
        if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
            endpoint = "http://" + endpoint.removeprefix("grpc://")
        return over_grpc.OTLPSpanExporter(endpoint)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        if endpoint and not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"
        return over_http.OTLPSpanExporter(endpoint)
    raise StartupError(f"the OTLP protocol {protocol!r} is not supported; use grpc or http/protobuf")
