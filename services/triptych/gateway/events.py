"""Server-sent events."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse

END = "data: [DONE]\n\n"


def event(data: dict[str, Any]) -> str:
    # ASCII only: some clients split lines at U+2028 and the like.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    return StreamingResponse(
        events, 200, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, "text/event-stream"
    )
