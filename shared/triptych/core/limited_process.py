"""Runs a function of untrusted input in a subprocess, within limits on its CPU time, memory and stack.

Nothing tells a costly input from a cheap one beforehand. So each is first tried for a moment, and only one
that needs longer joins the queue of slow work. The subprocess is a module whose main calls `serve_once`.
"""

import asyncio
import hashlib
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from triptych.core.lru_cache import LRUCache
from triptych.core.sizes import MIB
from triptych.core.work_queue import WorkQueue

NUM_QUICK_SLOTS = 2
_QUICK_CPU_SECONDS = 0.3
_MAX_MEMORY_BYTES = 2048 * MIB
_STACK_BYTES = 2 * MIB
"""A quarter of the usual stack, so what passes in the subprocess is safe in the server."""
_MAX_CACHED_BYTES = 16 * MIB
_CACHE_ENTRY_BYTES = _MAX_CACHED_BYTES // 1024
"""What each result counts for besides its output, which bounds their number too."""
_OUT_OF_TIME = -signal.SIGPROF
_CRASHED = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)


class LimitExceeded(Exception):
    """An input needs more than the limits allow. The message lacks a subject: "takes more than 5 s"."""


@dataclass(frozen=True)
class ProcessResult:
    """What a subprocess wrote, and whether it needed more than the first short try."""

    output: bytes
    is_slow: bool


class LimitedProcessPool:
    """Runs `python -m module` once for each new input, and caches the results, failures too."""

    def __init__(self, module: str, max_cpu_seconds: float) -> None:
        self._module = module
        self._max_cpu_seconds = max_cpu_seconds
        self._quick_queue = WorkQueue(NUM_QUICK_SLOTS, "quick-process")
        self._slow_queue = WorkQueue(1, "slow-process")
        # Exit status and output, by the input's digest and the time limit.
        self._cache: LRUCache[tuple[int, bytes]] = LRUCache(_MAX_CACHED_BYTES, _CACHE_ENTRY_BYTES)

    async def run(self, data: bytes) -> ProcessResult:
        """Returns the output for `data`, or raises `LimitExceeded`. Cancelling ends the subprocess."""
        status, output = await self._run_cached(data, self._quick_queue, _QUICK_CPU_SECONDS)
        is_slow = status == _OUT_OF_TIME
        if is_slow:
            status, output = await self._run_cached(data, self._slow_queue, self._max_cpu_seconds)
        if status == _OUT_OF_TIME:
            raise LimitExceeded(f"takes more than {self._max_cpu_seconds} s")
        if status in _CRASHED:
            raise LimitExceeded("is too large or too deeply nested")
        return ProcessResult(output, is_slow)

    async def _run_cached(self, data: bytes, queue: WorkQueue, cpu_seconds: float) -> tuple[int, bytes]:
        key = (hashlib.sha256(data).digest(), cpu_seconds)
        if result := self._cache.get(key):
            return result
        async with queue.slot(key):
            # Another caller may have run the same input meanwhile.
            status, output = self._cache.get(key) or await self._run_process(data, queue, cpu_seconds)
            self._cache.put(key, (status, output), len(output))
        return status, output

    async def _run_process(self, data: bytes, queue: WorkQueue, cpu_seconds: float) -> tuple[int, bytes]:
        command = [sys.executable, "-P", "-m", self._module, str(cpu_seconds)]
        # Popen uses vfork. uvloop's subprocesses would fork the whole server, with the loop stopped.
        process = subprocess.Popen(  # noqa: ASYNC220
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        try:
            output, log = await asyncio.shield(queue.run_in_thread(process.communicate, data))
        finally:
            process.kill()
        if process.returncode not in (0, _OUT_OF_TIME, *_CRASHED):
            raise RuntimeError(f"{self._module} ended with the status {process.returncode}: {log[-1000:]!r}")
        return process.returncode, output


def serve_once(function: Callable[[bytes], bytes]) -> None:
    """In the subprocess, sets the limits and writes `function` of standard input to standard output."""
    data = sys.stdin.buffer.read()
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The timer counts CPU time, and its signal ends the process even in native code.
    signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
    threading.stack_size(_STACK_BYTES)
    try:
        output = ThreadPoolExecutor(1).submit(function, data).result()
    except (MemoryError, RecursionError):
        os.abort()
    signal.setitimer(signal.ITIMER_PROF, 0)
    sys.stdout.buffer.write(output)
