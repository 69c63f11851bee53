"""The id that follows a request through every service."""

import re
import uuid
from contextvars import ContextVar

HEADER = "x-request-id"
_PLAIN = re.compile(r"[\w.:/+=@;-]{1,128}", re.ASCII)

request_id: ContextVar[str] = ContextVar("request_id", default="")


def adopt_request_id(offered: str | None) -> str:
    """The caller's id if it is fit for headers and logs, or else a new one."""
    request_id.set(offered if offered and _PLAIN.fullmatch(offered) else uuid.uuid4().hex)
    return request_id.get()
