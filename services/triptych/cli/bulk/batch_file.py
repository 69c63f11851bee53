"""OpenAI's batch format: makes a job of each line of an input file, and a line of output of its response."""

import functools
import json
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import click
import httpx

from triptych.cli.bulk.inputs import TextLines, check_line
from triptych.cli.bulk.jobs import Job, Result, TryLater, job_id
from triptych.core.errors import RequestError
from triptych.core.http_clients import HttpClients
from triptych.core.request_ids import REQUEST_ID_HEADER
from triptych.core.settings import Settings
from triptych.tokenizer.media.fetcher import MediaFetcher
from triptych.tokenizer.media.sources import read_source
from triptych.v1.content_pb2 import Audio

_AUDIO_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
_ROUTES = (
    *(
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
    ),
    *(
        "/v1/embeddings",
        "/score",
        "/v1/score",
        "/rerank",
        "/v1/rerank",
        "/v2/rerank",
        "/tokenize",
        "/detokenize",
    ),
    *_AUDIO_ROUTES,
)
_RETRIED_STATUSES = (429, 502, 503)
_JSON_TYPE = {"Content-Type": "application/json"}
_MAX_ERROR_LENGTH = 300


@dataclass(frozen=True)
class _Request:
    """One line of the input. `custom_id` is None if the line has none that is its own."""

    custom_id: str | int | None
    url: str = ""
    body: Any = None
    problem: str = ""
    """Why the line is not sent."""


class BatchFile(ExitStack):
    """The requests of an input file, for the server that `clients` reach."""

    def __init__(
        self, lines: TextLines, clients: HttpClients, settings: Settings, model_names: list[str]
    ) -> None:
        """`model_names` are the server's, which decide the result of a request that names none."""
        super().__init__()
        self._model_names = model_names
        self._lines = lines
        self._clients = clients
        self._fetcher = MediaFetcher(replace(settings, max_request_bytes=settings.max_audio_bytes))
        # On disk, so that memory does not grow with the file.
        self._first_lines = self.enter_context(closing(sqlite3.connect("")))
        self._first_lines.execute("CREATE TABLE lines (custom_id TEXT PRIMARY KEY, number) WITHOUT ROWID")

    def jobs(self) -> Iterator[Job]:
        """Yields a job for each line, with the same ids every time."""
        for number, line in self._lines:
            request = self._read_request(number, line)
            identity: Any = number
            if not request.problem:
                identity = (
                    request.custom_id,
                    request.url,
                    request.body,
                    request.body.get("model") or self._model_names,
                )
            yield Job(f"batch_req_{job_id(identity)}", functools.partial(self._run, request), len(line))

    def _read_request(self, number: int, line: str) -> _Request:
        custom_id = None
        try:
            fields = json.loads(line)
            custom_id = self._claim_custom_id(fields, number)
            check_line(line)
            return _Request(custom_id, *_read_call(fields))
        except json.JSONDecodeError as error:
            problem = f"it is not JSON: {error.msg} at column {error.colno}"
        except RecursionError:
            problem = "it is nested too deeply"
        except ValueError as error:
            problem = str(error)
        return _Request(custom_id, problem=f"line {number}: {problem}")

    def _claim_custom_id(self, fields: Any, number: int) -> str | int:
        """Returns a line's `custom_id`. Raises ValueError if it has none, or an earlier line has it."""
        custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
        if isinstance(custom_id, bool) or not isinstance(custom_id, str | int):
            raise ValueError("it must be an object with a custom_id, a url and a body")
        key = json.dumps(custom_id)
        self._first_lines.execute("INSERT OR IGNORE INTO lines VALUES (?, ?)", (key, number))
        [first] = self._first_lines.execute("SELECT number FROM lines WHERE custom_id = ?", (key,)).fetchone()
        if first != number:
            raise ValueError(f"its custom_id {key[:100]} is already that of line {first}")
        return custom_id

    async def _run(self, request: _Request) -> Result:
        if request.problem:
            return _refusal(request, request.problem)
        try:
            content = await self._form(request.body) if request.url in _AUDIO_ROUTES else _json(request.body)
        except RequestError as error:
            return _refusal(request, error.message)
        except ValueError as error:
            return _refusal(request, f"body: {error}")
        try:
            with self._clients.borrow() as client:
                response = await client.post(request.url, **content)
        except httpx.TransportError as error:
            raise TryLater(f"the server does not answer ({type(error).__name__})") from None
        result = _to_result(request, response)
        if response.status_code in _RETRIED_STATUSES:
            raise TryLater(result["error"]["message"])
        if response.status_code == 401:
            raise click.ClickException(result["error"]["message"])
        return result

    async def _form(self, body: dict[str, Any]) -> dict[str, Any]:
        """Returns the upload for a body that gives its recording, as in vLLM, by `file_url`."""
        url = body.get("file_url")
        if not isinstance(url, str):
            raise ValueError("give the recording as file_url: a data URL, or an http or https address")
        audio = Audio(url=url)
        await self._fetcher.fetch_all({"file_url": audio})
        fields = {
            name: _form_value(value)
            for name, value in body.items()
            if name != "file_url" and value is not None
        }
        return {"data": fields, "files": {"file": ("audio", read_source(audio, "file_url"))}}


def _read_call(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns a line's route and body, or raises ValueError."""
    url = fields.get("url")
    body = fields.get("body")
    if fields.get("method", "POST") != "POST":
        raise ValueError("its method must be POST")
    if url not in _ROUTES:
        raise ValueError(f"its url must be one of {', '.join(_ROUTES)}")
    if not isinstance(body, dict):
        raise ValueError("its body must be an object")
    if body.get("stream"):
        raise ValueError("a batch cannot stream; leave stream out")
    return url, body


def _json(body: dict[str, Any]) -> dict[str, Any]:
    return {"content": json.dumps(body), "headers": _JSON_TYPE}


def _form_value(value: Any) -> bytes | list[Any]:
    if isinstance(value, list):
        return list(map(_form_value, value))
    return (value if isinstance(value, str) else json.dumps(value)).encode()


def _refusal(request: _Request, message: str) -> Result:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return _to_result(request, httpx.Response(400, content=json.dumps({"error": error}), headers=_JSON_TYPE))


def _to_result(request: _Request, response: httpx.Response) -> Result:
    """Returns a line of output. A transcript in a format other than JSON is the `text` of its body."""
    is_json = response.headers.get("Content-Type", "").startswith("application/json")
    body = response.json() if is_json else {"text": response.text}
    error = None
    if response.status_code != 200:
        details = body.get("error")
        if not isinstance(details, dict):
            details = {"message": response.text[:_MAX_ERROR_LENGTH]}
        error = {"code": details.get("code") or details.get("type"), "message": details.get("message")}
    return {
        "custom_id": request.custom_id,
        "response": {
            "status_code": response.status_code,
            "request_id": response.headers.get(REQUEST_ID_HEADER),
            "body": body,
        },
        "error": error,
    }
