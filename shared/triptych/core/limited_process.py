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
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from triptych.core.sizes import MIB

Result = TypeVar("Result")

NUM_QUICK_SLOTS = 2
_QUICK_CPU_SECONDS = 0.3
_MAX_MEMORY_BYTES = 2048 * MIB
_STACK_BYTES = 2 * MIB
"""A quarter of the usual stack, so what passes in the subprocess is safe in the server."""
_MAX_CACHED_RESULTS = 1024
_MAX_CACHED_BYTES = 16 * MIB
_OUT_OF_TIME = -signal.SIGPROF
_CRASHED = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT)


class WorkQueue:
    """Slots for blocking work, each with a thread, which go in turn to the newest and the oldest waiter.

    So a newcomer does not wait for a burst that came before it, and nobody starves.
    """

    def __init__(self, num_slots: int, name: str) -> None:
        self._executor = ThreadPoolExecutor(num_slots, name)
        self._num_free_slots = num_slots
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._newest_is_next = True
        self._key_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def slot(self, key: object) -> AsyncIterator[None]:
        """Holds a slot. Callers with equal keys, such as a request's choices, queue one at a time."""
        key_lock = self._key_locks.setdefault(key, asyncio.Lock())
        async with key_lock:
            await self._acquire()
            try:
                yield
            finally:
                self._release()

    async def run_in_thread(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls `function(*args)` on the thread of a slot that the caller holds."""
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *args)

    async def _acquire(self) -> None:
        if self._num_free_slots:
            self._num_free_slots -= 1
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self._release()
            elif waiter in self._waiters:
                self._waiters.remove(waiter)
            raise

    def _release(self) -> None:
        while self._waiters:
            waiter = self._waiters.pop() if self._newest_is_next else self._waiters.popleft()
            if not waiter.cancelled():
                self._newest_is_next = not self._newest_is_next
                waiter.set_result(None)
                return
        self._num_free_slots += 1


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
        # Exit status and output, by the input's digest and the time limit. The least recently used is first.
        self._cache: OrderedDict[tuple[bytes, float], tuple[int, bytes]] = OrderedDict()
        self._num_cached_bytes = 0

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
        if key not in self._cache:
            async with queue.slot(key):
                # Another caller may have run the same input meanwhile.
                if key not in self._cache:
                    self._add_to_cache(key, await self._run_process(data, queue, cpu_seconds))
        self._cache.move_to_end(key)
        return self._cache[key]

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

    def _add_to_cache(self, key: tuple[bytes, float], result: tuple[int, bytes]) -> None:
        self._num_cached_bytes += len(result[1])
        while self._cache and (
            len(self._cache) >= _MAX_CACHED_RESULTS or self._num_cached_bytes > _MAX_CACHED_BYTES
        ):
            _, (_, evicted_output) = self._cache.popitem(last=False)
            self._num_cached_bytes -= len(evicted_output)
        self._cache[key] = result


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
