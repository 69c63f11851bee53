"""Converts every failure to its route's error body, with the HTTP status that fits its cause.

A function that takes the request's `path` writes Anthropic's body for the Messages API, and else OpenAI's.
"""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import WebSocketRoute

from triptych.core import errors
from triptych.telemetry.request_log import current_record

_CODES_BY_STATUS = {
    401: "invalid_api_key",
    404: "model_not_found",
    413: "request_too_large",
    429: "overloaded",
    503: "unavailable",
    504: "timeout",
}
"""The `code` field in the body of a `RequestError`."""
MESSAGES_PATH = "/v1/messages"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": str(errors.RETRY_SECONDS)},
    503: {"Retry-After": str(errors.RETRY_SECONDS)},
}


class Error(BaseModel):
    """The description of a failure. `param` is the path of the parameter at fault, if there is one."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    """The body of every response with a 4xx or 5xx status."""

    error: Error


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse},
    "5XX": {"model": ErrorResponse},
}
"""The error responses that the OpenAPI schema lists for every route."""


class BodyReadError(HTTPException):
    """Wraps a `RequestError` raised while a body is read, where FastAPI passes on only `HTTPException`s."""

    def __init__(self, error: errors.RequestError) -> None:
        super().__init__(status_code=400)
        self.error = error


def is_messages_api(path: str) -> bool:
    return f"{MESSAGES_PATH}/" in f"{path}/"


def error_body(error: errors.RequestError, path: str = "") -> dict[str, Any]:
    """Returns the `{"error": {...}}` object for an error."""
    status = errors.HTTP_STATUSES[type(error)]
    return _make_body(status, error.message, path, param=error.param, code=_CODES_BY_STATUS.get(status))


def error_response(error: errors.RequestError, path: str) -> JSONResponse:
    """Returns the HTTP response for an error, with its status and any headers that the status calls for."""
    status = errors.HTTP_STATUSES[type(error)]
    return JSONResponse(error_body(error, path), status_code=status, headers=_HEADERS_BY_STATUS.get(status))


def from_pydantic_error(location: Sequence[int | str], message: str) -> errors.InvalidRequest:
    """Converts a pydantic error's `loc` and `msg` to an error with a path like `messages[0].role`."""
    if location and location[-1] == "[key]":
        # A dict's key is invalid, so the dict is the parameter at fault.
        location = location[:-2]
    path = ""
    for step in location:
        if isinstance(step, int):
            path += f"[{step}]"
        # A step with a bracket is not a field: it is the member of a union that pydantic tried.
        elif "[" not in step:
            path += f".{step[:200]}"
    problem = message.removeprefix("Value error, ")
    if not path and problem != message:
        return errors.InvalidRequest(f"the request: {problem}")
    if not path:
        return errors.InvalidRequest("the body must be a JSON object, sent as Content-Type: application/json")
    return errors.invalid(path.lstrip(".")[:200], problem)


def add_error_handlers(app: FastAPI) -> None:
    """Makes `app` answer every exception with an error body."""

    @app.exception_handler(errors.RequestError)
    async def request_error(request: Request, error: errors.RequestError) -> JSONResponse:
        errors.drop_tracebacks(error)
        return error_response(error, request.scope["path"])

    @app.exception_handler(RequestValidationError)
    async def validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        # FastAPI starts each location with "body".
        return error_response(from_pydantic_error(first["loc"][1:], first["msg"]), request.scope["path"])

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> JSONResponse:
        if isinstance(error, BodyReadError):
            return error_response(error.error, request.scope["path"])
        message = _describe_unknown_route(request) if error.status_code == 404 else error.detail
        body = _make_body(error.status_code, message, request.scope["path"])
        return JSONResponse(body, status_code=error.status_code, headers=error.headers)

    @app.exception_handler(Exception)
    async def unexpected_error(request: Request, error: Exception) -> JSONResponse:
        message = errors.unexpected(error).message
        return JSONResponse(_make_body(500, message, request.scope["path"]), status_code=500)


def _describe_unknown_route(request: Request) -> str:
    routes = [
        f"{'/'.join(methods).upper()} {path}" for path, methods in request.app.openapi()["paths"].items()
    ]
    routes += [f"WebSocket {route.path}" for route in request.app.routes if isinstance(route, WebSocketRoute)]
    path = request.scope["path"][:100]
    return f"there is no route {request.method} {path!r}; the routes are: {', '.join(routes)}"


def _make_body(
    status: int, message: str, path: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    current_record().error = message
    if is_messages_api(path):
        error_type = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": _replace_surrogates(message)}}
    if status >= 500:
        error_type = "server_error"
    elif status == 429:
        error_type = "rate_limit_error"
    else:
        error_type = "invalid_request_error"
    error = {
        "message": _replace_surrogates(message),
        "type": error_type,
        "param": _replace_surrogates(param) if param else None,
        "code": code,
    }
    return {"error": error}


def _replace_surrogates(text: str) -> str:
    """Replaces lone surrogates, which an error may quote from a JSON request but UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
