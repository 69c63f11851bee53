"""Formats server-sent events."""

import json
from collections.abc import AsyncIterator

from fastapi.responses import StreamingResponse

from triptych.gateway.protocol import JsonObject

SSE_DONE = "data: [DONE]\n\n"
"""The server-sent event that ends a successful stream."""
SSE_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    # These two stop proxies from buffering.
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def sse_event(data: JsonObject) -> str:
    """Formats a JSON object, whose arrays may be iterators, as one server-sent event."""
    # The JSON is ASCII only, because some clients split lines at U+2028 and the like.
    return f"data: {json.dumps(data, separators=(',', ':'), default=list)}\n\n"


def named_sse_event(data: JsonObject) -> str:
    """Formats a server-sent event that is named after its `type`."""
    return f"event: {data['type']}\n{sse_event(data)}"


def sse_error_event(body: JsonObject) -> str:
    """Formats an error's body as an event, which has a name in Anthropic's dialect."""
    return named_sse_event(body) if "type" in body else sse_event(body)


def sse_response(events: AsyncIterator[str]) -> StreamingResponse:
    """Returns a response that streams server-sent events."""
    return StreamingResponse(events, headers=SSE_HEADERS)
