"""Ignores the unknown fields of a request, and names them in a response header and once in the log."""

import logging
import re
from contextvars import ContextVar
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.errors import invalid

logger = logging.getLogger(__name__)

IGNORED_PARAMETERS_HEADER = "x-ignored-parameters"
_MAX_REPORTED_FIELDS = 16
_MAX_REPORTED_LENGTH = 128
"""With `_MAX_REPORTED_FIELDS`, this keeps the header within the 4 KiB that proxies allow by default."""
_MAX_LOGGED_FIELDS = 1024
_LIST_INDEX = re.compile(r"\[\d+\]")

_ignored_fields: ContextVar[dict[str, str] | None] = ContextVar("ignored_fields", default=None)
"""The first path of each field that the current request has had ignored, by that path without indices."""


def ignore_or_refuse(path: str) -> None:
    """Records an unknown field. Outside `UnknownFieldsMiddleware` nobody would be told, so it is refused."""
    ignored = _ignored_fields.get()
    if ignored is None:
        raise invalid(path, "this parameter is not supported")
    if len(ignored) <= _MAX_REPORTED_FIELDS:
        ignored.setdefault(_LIST_INDEX.sub("[]", path), path)


class UnknownFieldsMiddleware:
    """Lets HTTP requests have unknown fields. `--strict-parameters` leaves it out."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._logged_fields: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ignored: dict[str, str] = {}
        # A WebSocket's headers are sent before its first event.
        _ignored_fields.set(ignored if scope["type"] == "http" else None)

        async def send_with_header(message: Message) -> None:
            if ignored and message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), _header(list(ignored.values()))]
                for field in ignored:
                    self._log_once(_printable(field))
            await send(message)

        await self._app(scope, receive, send_with_header)

    def _log_once(self, field: str) -> None:
        if field not in self._logged_fields and len(self._logged_fields) < _MAX_LOGGED_FIELDS:
            self._logged_fields.add(field)
            logger.warning("ignoring the unknown field %s in requests; see --strict-parameters", field)


def _header(paths: list[str]) -> tuple[bytes, bytes]:
    names = list(map(_printable, paths[:_MAX_REPORTED_FIELDS]))
    if len(paths) > _MAX_REPORTED_FIELDS:
        names.append("+more")
    return IGNORED_PARAMETERS_HEADER.encode(), ", ".join(names).encode()


def _printable(path: str) -> str:
    # An empty name would end the header in a space, which HTTP forbids.
    return quote(path, safe="[]", errors="replace")[:_MAX_REPORTED_LENGTH] or '""'
