"""Every failure in OpenAI's error envelope, with a true status."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from triptych.core import errors

_STATUSES: dict[type[errors.RequestError], tuple[int, str | None]] = {
    errors.InvalidRequest: (400, None),
    errors.Unauthenticated: (401, "invalid_api_key"),
    errors.TooLarge: (413, "request_too_large"),
    errors.NotFound: (404, "model_not_found"),
    errors.Overloaded: (429, "overloaded"),
    errors.InternalError: (500, None),
    errors.Unavailable: (503, "unavailable"),
    errors.ReplicaLost: (503, "unavailable"),
    errors.DeadlineExceeded: (504, "timeout"),
}
_RETRY = {"Retry-After": str(errors.RETRY_SECONDS)}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: Error


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse},
    "5XX": {"model": ErrorResponse},
}


class Refusal(HTTPException):
    """Carries an error out of the reading of a body, where FastAPI lets only its own kind pass."""

    def __init__(self, error: errors.RequestError) -> None:
        super().__init__(400)
        self.error = error


def _envelope(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    # A message may quote a lone surrogate, which JSON can carry in but UTF-8 cannot carry out.
    message, param = (text and text.encode(errors="replace").decode() for text in (message, param or ""))
    return {"error": {"message": message, "type": kind, "param": param or None, "code": code}}


def envelope(error: errors.RequestError) -> dict[str, Any]:
    status, code = _STATUSES[type(error)]
    return _envelope(status, error.message, error.param, code)


def error_response(error: errors.RequestError) -> JSONResponse:
    status = _STATUSES[type(error)][0]
    return JSONResponse(envelope(error), status, _HEADERS.get(status))


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(errors.RequestError)
    async def request_error(_: Request, error: errors.RequestError) -> JSONResponse:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        return error_response(explain(problem["loc"][1:], problem["msg"]))

    @app.exception_handler(HTTPException)
    async def http_error(_: Request, error: HTTPException) -> JSONResponse:
        if isinstance(error, Refusal):
            return error_response(error.error)
        return JSONResponse(_envelope(error.status_code, error.detail), error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def unexpected_error(_: Request, error: Exception) -> JSONResponse:
        return JSONResponse(
            _envelope(500, f"an unexpected {type(error).__name__}; the server's log has more"), 500
        )


def explain(place: Sequence[int | str], message: str) -> errors.InvalidRequest:
    """One of pydantic's errors as ours."""
    steps = place[:-2] if place and place[-1] == "[key]" else place
    # pydantic also names the alternative of a union that it tried.
    steps = [step for step in steps if isinstance(step, int) or "[" not in step]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    if not path:
        return errors.InvalidRequest("the body must be a JSON object, sent as Content-Type: application/json")
    return errors.invalid(path.lstrip(".")[:200], message.removeprefix("Value error, "))
