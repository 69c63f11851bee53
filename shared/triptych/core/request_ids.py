"""The request id, which follows a request through every service and appears in their logs."""

import re
import uuid
from contextvars import ContextVar

REQUEST_ID_HEADER = "x-request-id"
"""The HTTP header and gRPC metadata key that carries the request id."""
_VALID_ID = re.compile(r"[\w.:/+=@;-]{1,128}", re.ASCII)

request_id: ContextVar[str] = ContextVar("request_id", default="")
"""The id of the request that the current task serves. It is empty outside a request."""


def adopt_request_id(client_id: str | None) -> str:
    """Sets and returns the request id: the client's if it is safe in headers and logs, or else a new one."""
    if client_id and _VALID_ID.fullmatch(client_id):
        request_id.set(client_id)
    else:
        request_id.set(uuid.uuid4().hex)
    return request_id.get()
