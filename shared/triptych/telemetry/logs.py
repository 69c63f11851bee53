"""Configures logging: messages go to standard error, as text or JSON, with the name of their process."""

import json
import logging
import re
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace

from triptych.core.redaction import redact
from triptych.core.request_ids import request_id

_PLAIN_VALUE = re.compile(r"[\w./:+-]+", re.ASCII)
_PROGRESS_SECONDS = 7
"""With the quarter of it that follows a message, the longest silence is under 10 s."""


class _TextFormatter(logging.Formatter):
    """Formats a record as `TIME PROCESS: MESSAGE`."""

    def __init__(self, process: str, *, redact_exceptions: bool) -> None:
        escaped_process = process.replace("%", "%%")
        super().__init__(fmt=f"%(asctime)s {escaped_process}: %(message)s", datefmt="%H:%M:%S")
        self._process = process
        self._redact_exceptions = redact_exceptions

    def format(self, record: logging.LogRecord) -> str:
        # Libraries log the URLs that they fail to reach, with any password in them.
        return redact(super().format(record) + _format_fields(getattr(record, "fields", {})))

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
        fields |= getattr(record, "fields", {})
        span_context = trace.get_current_span().get_span_context()
        if span_context.is_valid:
            fields["trace_id"] = trace.format_trace_id(span_context.trace_id)
            fields["span_id"] = trace.format_span_id(span_context.span_id)
        if record.exc_info:
            fields["exception"] = redact(self.formatException(record.exc_info))
        return json.dumps({name: value for name, value in fields.items() if value})


def _format_fields(fields: dict[str, Any]) -> str:
    """Formats a record's `extra={"fields": ...}` as logfmt, in which no value can end the line."""
    return "".join(
        f" {name}={value if _PLAIN_VALUE.fullmatch(str(value)) else json.dumps(value)}"
        for name, value in fields.items()
    )


@contextmanager
def repeating_progress() -> Iterator[None]:
    """Repeats the last message, with the time since, whenever the block has logged nothing for a while."""
    last_message = "starting"
    last_time = time.monotonic()
    is_done = threading.Event()

    def remember(record: logging.LogRecord) -> bool:
        nonlocal last_message, last_time
        if record.name != __name__:
            last_time = time.monotonic()
            if record.levelno == logging.INFO:
                last_message = re.split("[,:] ", record.getMessage())[0]
        return True

    def repeat() -> None:
        while not is_done.wait(_PROGRESS_SECONDS):
            silent_seconds = time.monotonic() - last_time
            if silent_seconds > _PROGRESS_SECONDS / 4:
                logging.getLogger(__name__).info("still at it after %d s: %s", silent_seconds, last_message)

    handlers = logging.getLogger().handlers.copy()
    for handler in handlers:
        handler.addFilter(remember)
    threading.Thread(target=repeat, name="progress", daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
        for handler in handlers:
            handler.removeFilter(remember)


def start_logging(process: str, level: str, format: str) -> None:
    """Configures this process's logging. Exceptions' messages are logged only at the level `debug`."""
    formatter_class = _JsonFormatter if format == "json" else _TextFormatter
    handler = logging.StreamHandler()
    handler.setFormatter(formatter_class(process, redact_exceptions=level != "debug"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Libraries stay at `warning`, because at `info` they log every probe and download.
    logging.getLogger("triptych").setLevel(level.upper())
