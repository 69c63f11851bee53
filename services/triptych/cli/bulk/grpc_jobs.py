"""Makes jobs of calls to a model's gRPC port, for `triptych ask`, `embed` and `transcribe`."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import grpc

from triptych.cli.bulk.jobs import Job, Result, TryLater, job_id

_FIELD_PATH = re.compile(r"^(inputs|messages)\[\S*: ")
_RETRY_INFO_TYPE = b"google.rpc.RetryInfo"


def grpc_job(id: str, subject: Result, call: Callable[[], Awaitable[Result]], num_bytes: int = 0) -> Job:
    """Returns a job whose result has the fields of `subject`, which name its input, and those of the call."""

    async def run() -> Result:
        try:
            return subject | await call() | {"error": None}
        except grpc.aio.AioRpcError as error:
            message = _in_command_terms(error.details() or error.code().name)
            if error.code() == grpc.StatusCode.UNAVAILABLE or _is_overload(error):
                raise TryLater(message) from None
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise click.ClickException(message) from None
        except OSError as error:
            message = f"{error.filename}: {error.strerror}"
        except ValueError as error:
            message = str(error)
        return subject | {"error": {"message": message}}

    return Job(id, run, num_bytes)


def file_job(path: Path, options: Any, call: Callable[[], Awaitable[Result]]) -> Job:
    """Returns the job for a file. `options` is a JSON value with all else that decides its result."""
    size = 0
    # The call reports a file that cannot be read.
    with suppress(OSError):
        size = path.stat().st_size
    return grpc_job(job_id(str(path.absolute()), size, options), {"file": str(path)}, call, size)


def _in_command_terms(message: str) -> str:
    """Drops the path of a gRPC field, since each job has one input, and names the flag for a parameter."""
    return _FIELD_PATH.sub("", message).replace("give truncate_prompt_tokens", "give --truncate")


def _is_overload(error: grpc.aio.AioRpcError) -> bool:
    """Whether a queue was full. The same status without a delay means that the input is too large."""
    details = (error.trailing_metadata() or grpc.aio.Metadata()).get("grpc-status-details-bin")
    return isinstance(details, bytes) and _RETRY_INFO_TYPE in details
