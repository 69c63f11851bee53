"""One line a message, on standard error, saying which process wrote it."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace

from triptych.core.request_ids import request_id


class _Formatter(logging.Formatter):
    def __init__(self, process: str, is_discreet: bool) -> None:
        super().__init__(f"%(asctime)s {process.replace('%', '%%')}: %(message)s", "%H:%M:%S")
        self._process, self._is_discreet = process, is_discreet

    def formatException(self, ei: Any) -> str:
        """Leaves out an exception's message, which may quote a prompt."""
        if not self._is_discreet:
            return super().formatException(ei)
        kind, _, frames = ei
        return f"Traceback (most recent call last):\n{''.join(traceback.format_tb(frames))}{kind.__name__}"


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        span = trace.get_current_span().get_span_context()
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "trace_id": span.is_valid and trace.format_trace_id(span.trace_id),
            "span_id": span.is_valid and trace.format_span_id(span.span_id),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value})


def start_logging(process: str, level: str, format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter((_JsonFormatter if format == "json" else _Formatter)(process, level != "debug"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Libraries stay at warnings: at their own `info` they would log every probe and download.
    logging.getLogger("triptych").setLevel(level.upper())
