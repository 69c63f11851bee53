"""Every failure in OpenAI's error envelope, with a true status."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from triptych.core import errors

_STATUSES: dict[type[errors.RequestError], tuple[int, str | None]] = {
    errors.InvalidRequest: (400, None),
    errors.NotFound: (404, "model_not_found"),
    errors.Overloaded: (429, "overloaded"),
    errors.InternalError: (500, None),
    errors.Unavailable: (503, "unavailable"),
    errors.DeadlineExceeded: (504, "timeout"),
}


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


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(errors.RequestError)
    async def request_error(_: Request, error: errors.RequestError) -> JSONResponse:
        status = _STATUSES[type(error)][0]
        return JSONResponse(envelope(error), status, {"Retry-After": "1"} if status in (429, 503) else None)

    @app.exception_handler(RequestValidationError)
    async def validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        return await request_error(request, _explain(error.errors()[0]))

    @app.exception_handler(HTTPException)
    async def http_error(_: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse(_envelope(error.status_code, error.detail), error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def unexpected_error(_: Request, error: Exception) -> JSONResponse:
        return JSONResponse(
            _envelope(500, f"an unexpected {type(error).__name__}; the server's log has more"), 500
        )


def _explain(problem: dict[str, Any]) -> errors.InvalidRequest:
    if problem["type"] == "json_invalid":
        return errors.InvalidRequest(f"the body is not JSON: {problem['ctx']['error']}")
    steps = problem["loc"][1:-2] if problem["loc"][-1] == "[key]" else problem["loc"][1:]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    if not path:
        return errors.InvalidRequest("the body must be a JSON object, sent as Content-Type: application/json")
    return errors.invalid(path.lstrip(".")[:200], problem["msg"].removeprefix("Value error, "))
