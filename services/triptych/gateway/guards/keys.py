"""Asks for the API key on every route but those that tell nothing."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from triptych.core.api_keys import ApiKeys
from triptych.core.errors import Unauthenticated
from triptych.gateway.errors import error_response

_OPEN_PATHS = ("/health", "/metrics", "/docs", "/openapi.json")
_KEY_PROTOCOL = "openai-insecure-api-key."
"""A browser cannot set a WebSocket's headers, so OpenAI's clients put the key in a subprotocol."""


class RequireKey:
    def __init__(self, app: ASGIApp, keys: ApiKeys, root_path: str) -> None:
        self._app, self._keys = app, keys
        self._open = {prefix + path for prefix in ("", root_path) for path in _OPEN_PATHS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in self._open:
                self._keys.require(_authorization(scope))
        except Unauthenticated as error:
            return await error_response(error)(scope, receive, send)
        return await self._app(scope, receive, send)


def _authorization(scope: Scope) -> str | None:
    for protocol in scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_PROTOCOL):
            return f"Bearer {protocol.removeprefix(_KEY_PROTOCOL)}"
    return Headers(scope=scope).get("authorization")
