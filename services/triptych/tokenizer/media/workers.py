"""Runs a parser of strangers' files in a subprocess, which has limits on time and memory and can be killed.

A job is a generator function. The subprocess writes each of its results as a length and a pickle.
"""

import io
import math
import os
import pickle
import pkgutil
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import IO, Any

import psutil

from triptych.core.cancellation import raise_if_cancelled

_CANCEL_POLL_SECONDS = 0.05
_NICENESS = 10
_WALL_SECONDS_PER_CPU_SECOND = 10
"""At its low priority, a subprocess gets about a tenth of a busy core."""
_LENGTH_BYTES = 8
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)


class MediaError(Exception):
    """A file is refused. The message is for the client."""


class WorkerFailure(MediaError):
    """A file is refused because its subprocess crashed or reached a limit."""


@dataclass(frozen=True)
class Limits:
    """What one job may take, and what its errors call the file, such as "video"."""

    noun: str
    cpu_seconds: float
    num_bytes: int


def run_job(function: str, arguments: tuple[Any, ...], limits: Limits) -> Generator[Any]:
    """Yields what `function`, given as `module:name`, yields. Closing the generator ends the subprocess."""
    command = [sys.executable, "-P", "-m", "triptych.tokenizer.media.worker_main"]
    # Each thread's arena would count against the limit on memory.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
    deadline = time.monotonic() + limits.cpu_seconds * _WALL_SECONDS_PER_CPU_SECOND
    # In a group of its own, it is spared the Ctrl-C after which the server finishes its requests.
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=0
    ) as process:
        assert process.stdin and process.stdout
        try:
            with io.BufferedWriter(process.stdin) as requests:
                pickle.dump((function, arguments, limits), requests)
            while length := int.from_bytes(_read(process.stdout, _LENGTH_BYTES, deadline)):
                result = pickle.loads(_read(process.stdout, length, deadline))
                if isinstance(result, MediaError):
                    raise result
                yield result
        except TimeoutError:
            raise _exit_error(-signal.SIGXCPU, limits) from None
        except (EOFError, BrokenPipeError):
            raise _exit_error(process.wait(), limits) from None
        finally:
            process.kill()


def _read(pipe: IO[bytes], num_bytes: int, deadline: float) -> bytearray:
    """Reads exactly `num_bytes`, or raises EOFError, or TimeoutError at the deadline."""
    readable = select.poll()
    readable.register(pipe, select.POLLIN)
    data = bytearray()
    while len(data) < num_bytes:
        raise_if_cancelled()
        if time.monotonic() > deadline:
            raise TimeoutError
        if readable.poll(1000 * _CANCEL_POLL_SECONDS):
            chunk = pipe.read(min(num_bytes - len(data), 1 << 20))
            if not chunk:
                raise EOFError
            data += chunk
    return data


def _exit_error(status: int, limits: Limits) -> Exception:
    """Returns the error for a subprocess that ended with this status before its job did."""
    if status == -signal.SIGXCPU:
        return WorkerFailure(f"the {limits.noun} takes far longer to decode than its size explains")
    if -status in _CRASH_SIGNALS:
        return WorkerFailure(f"the {limits.noun} is damaged: its decoder crashed")
    return RuntimeError(f"the {limits.noun}'s decoder ended with the status {status}")


def _lower_limit(kind: int, limit: int) -> None:
    _, hard_limit = resource.getrlimit(kind)
    if hard_limit == resource.RLIM_INFINITY or limit < hard_limit:
        resource.setrlimit(kind, (limit, hard_limit))


def serve_job() -> None:
    """Does one job, in the subprocess."""
    name, arguments, limits = pickle.load(sys.stdin.buffer)
    function = pkgutil.resolve_name(name)
    os.nice(_NICENESS)
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_CPU, math.ceil(limits.cpu_seconds))
    memory = psutil.Process().memory_info()
    _lower_limit(resource.RLIMIT_AS, memory.vms - memory.rss + limits.num_bytes)
    output = sys.stdout.buffer

    def write(result: Any) -> None:
        data = pickle.dumps(result)
        output.writelines((len(data).to_bytes(_LENGTH_BYTES), data))
        output.flush()

    try:
        for result in function(*arguments):
            write(result)
    except MediaError as error:
        write(error)
    except MemoryError:
        write(WorkerFailure(f"the {limits.noun} takes far more memory to decode than its size explains"))
    output.write(bytes(_LENGTH_BYTES))
    output.flush()
