"""Configures logging: messages go to standard error, as text or JSON, with the name of their process."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace

from triptych.core.redaction import redact
from triptych.core.request_ids import request_id


class _TextFormatter(logging.Formatter):
    """Formats a record as `TIME PROCESS: MESSAGE`."""

    def __init__(self, process: str, *, redact_exceptions: bool) -> None:
        escaped_process = process.replace("%", "%%")
        super().__init__(fmt=f"%(asctime)s {escaped_process}: %(message)s", datefmt="%H:%M:%S")
        self._process = process
        self._redact_exceptions = redact_exceptions

    def format(self, record: logging.LogRecord) -> str:
        # Libraries log the URLs that they fail to reach, with any password in them.
        return redact(super().format(record))

    def formatException(self, ei: Any) -> str:
        """Formats a traceback. When redacting, omits the exception's message, which may quote a prompt."""
        if not self._redact_exceptions:
            return super().formatException(ei)
        exception_type, _, exception_traceback = ei
        stack = "".join(traceback.format_tb(exception_traceback))
        return f"Traceback (most recent call last):\n{stack}{exception_type.__name__}"


class _JsonFormatter(_TextFormatter):
    """Formats a record as one JSON object, with the current request and trace ids if there are any."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": redact(record.getMessage()),
            "request_id": request_id.get(),
        }
        span_context = trace.get_current_span().get_span_context()
        if span_context.is_valid:
            fields["trace_id"] = trace.format_trace_id(span_context.trace_id)
            fields["span_id"] = trace.format_span_id(span_context.span_id)
        if record.exc_info:
            fields["exception"] = redact(self.formatException(record.exc_info))
        return json.dumps({name: value for name, value in fields.items() if value})


def start_logging(process: str, level: str, format: str) -> None:
    """Configures this process's logging. Exceptions' messages are logged only at the level `debug`."""
    formatter_class = _JsonFormatter if format == "json" else _TextFormatter
    handler = logging.StreamHandler()
    handler.setFormatter(formatter_class(process, redact_exceptions=level != "debug"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Libraries stay at `warning`, because at `info` they log every probe and download.
    logging.getLogger("triptych").setLevel(level.upper())
