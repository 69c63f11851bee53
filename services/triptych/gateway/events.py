"""Server-sent events, fed by a gRPC call."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi.responses import StreamingResponse

from triptych.rpc.channels import Call

END = "data: [DONE]\n\n"


def event(data: dict[str, Any]) -> str:
    # ASCII only: some clients split lines at U+2028 and the like.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    return StreamingResponse(
        events, 200, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, "text/event-stream"
    )


def until_request_ends(call: Call) -> Call:
    """A response that is cancelled before it has begun never enters its generator, so cannot end the call."""
    handler = asyncio.current_task()
    assert handler
    handler.add_done_callback(lambda _: call.cancel())
    return call
