"""The one log line of each request. It holds no prompt, media or key.

A tokenizer logs the requests that reach it, since it knows their times even if the client has left. The
gateway logs the others, and those that it makes several calls for.
"""

import logging
import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import trace

from triptych.core.request_ids import request_id
from triptych.telemetry.timeline import Timeline

logger = logging.getLogger(__name__)

HTTP_ROUTE_HEADER = "x-triptych-http-route"
"""The gRPC metadata in which the gateway names a call's HTTP route, or sends `LOGGED_BY_GATEWAY`."""
LOGGED_BY_GATEWAY = "-"
ABANDONED_STATUS = 499
"""nginx's status for a request whose client left."""
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?(\1(?!\w)|$)""", re.DOTALL)
_MAX_TEXT_LENGTH = 200
_MAX_TRACKED_KEYS = 65_536


@dataclass(eq=False)
class RequestRecord:
    """What is known of the request that the current task serves."""

    route: str = ""
    model: str = ""
    error: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    """The counts of tokens, by their names in the log."""
    timeline: Timeline = field(default_factory=Timeline)
    num_encoder_items: int = 0
    num_encoder_misses: int = 0
    _item_keys: set[str] = field(default_factory=set)

    def add_item(self, key: str) -> None:
        """Counts an item that the request needs the embeddings of, unless it has been counted."""
        self.num_encoder_items += key not in self._item_keys
        if len(self._item_keys) < _MAX_TRACKED_KEYS:
            self._item_keys.add(key)

    def encoder_counts(self) -> dict[str, int]:
        num_hits = max(self.num_encoder_items - self.num_encoder_misses, 0)
        return {"encoder_items": self.num_encoder_items, "encoder_cache_hits": num_hits}


_current_record: ContextVar[RequestRecord] = ContextVar("request_record")


def start_record(route: str) -> RequestRecord:
    """Gives the current task, and those that it starts, a new record."""
    record = RequestRecord(route)
    _current_record.set(record)
    return record


def current_record() -> RequestRecord:
    """Returns the current request's record or, outside a request, one that nobody reads."""
    return _current_record.get(None) or RequestRecord()


def log_request(record: RequestRecord, status: int | str, seconds: dict[str, float]) -> None:
    """Writes a request's line. Its fields that are empty or zero are left out."""
    span_context = trace.get_current_span().get_span_context()
    fields: dict[str, Any] = {
        "request_id": request_id.get(),
        "trace_id": trace.format_trace_id(span_context.trace_id) if span_context.is_valid else "",
        "route": record.route[:_MAX_TEXT_LENGTH],
        "model": record.model,
        "status": status,
        "error": _without_user_text(record.error),
        **record.counts,
        **record.encoder_counts(),
        **{f"{name}_ms": round(1000 * value, 1) for name, value in seconds.items()},
    }
    if record.error and not seconds["prefill"]:
        # Items that were still waiting are neither hits nor misses.
        del fields["encoder_cache_hits"]
    logger.info("request", extra={"fields": {name: value for name, value in fields.items() if value}})


def _without_user_text(message: str) -> str:
    """Cuts an error's message where it may quote the request: in quotes, and after "field: problem:"."""
    cause = ": ".join(_QUOTED.sub("'...'", message).split(": ")[:2])
    return cause.partition("\n")[0][:_MAX_TEXT_LENGTH]
