"""Runs many jobs against a server, a bounded number at a time, and shows the progress and the time left."""

import asyncio
import hashlib
import json
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from triptych.core.sizes import MIB

Result = dict[str, Any]
"""A job's outcome as a JSON object. Its `error` is null, or an object with a `message`."""

_MAX_BYTES_IN_FLIGHT = 256 * MIB
"""The size of the inputs of all running jobs, besides one job of any size."""
_RETRY_TIMEOUT_SECONDS = 120
"""How long a server may be busy or gone, with no job finishing, before the run stops."""
_FIRST_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 4
_LOG_INTERVAL_SECONDS = 10


class TryLater(Exception):
    """The server is full, restarting or out of reach, which is not the job's fault."""


@dataclass(frozen=True)
class Job:
    """One request. `run` raises `TryLater`, or a click error to stop the whole run."""

    id: str
    """A name that is the same in every run, and differs for any other request."""
    run: Callable[[], Awaitable[Result]]
    num_bytes: int = 0


def job_id(*identity: Any) -> str:
    """Hashes the JSON values that decide a job's result."""
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


class JobRunner:
    """One run of `num_jobs`, of which an earlier run has finished `num_done`, as `done_before` says."""

    def __init__(
        self, num_jobs: int, num_done: int, max_concurrency: int, done_before: str = "in an earlier run"
    ) -> None:
        self._num_jobs = num_jobs
        self._num_done_before = num_done
        self._done_before = done_before
        self._num_done = num_done
        self._max_concurrency = max_concurrency
        self._num_failed = 0
        self._start_time = time.monotonic()
        self._last_result_time = self._start_time
        console = Console(stderr=True)
        # The bar is redrawn rarely, because the server may be running on the same cores.
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=console,
            refresh_per_second=2,
            speed_estimate_period=300,
            redirect_stdout=sys.stdout.isatty(),
            disable=not console.is_terminal,
        )
        self._bar_task = self._bar.add_task("", total=num_jobs, completed=num_done)

    async def run(self, jobs: Iterable[Job], on_result: Callable[[Job, Result], None]) -> int:
        """Runs the jobs, reading each only when there is room for it. Returns how many failed."""
        running: dict[asyncio.Task[Result], Job] = {}
        finished: asyncio.Queue[asyncio.Task[Result]] = asyncio.Queue()
        num_bytes = 0

        async def finish_one() -> None:
            nonlocal num_bytes
            task = await finished.get()
            job = running.pop(task)
            num_bytes -= job.num_bytes
            on_result(job, task.result())
            self._count(task.result())

        reporter = asyncio.create_task(self._report_without_terminal())
        try:
            with self._bar:
                for job in jobs:
                    while running and (
                        len(running) >= self._max_concurrency
                        or num_bytes + job.num_bytes > _MAX_BYTES_IN_FLIGHT
                    ):
                        await finish_one()
                    task = asyncio.create_task(self._run_with_retries(job))
                    task.add_done_callback(finished.put_nowait)
                    running[task] = job
                    num_bytes += job.num_bytes
                while running:
                    await finish_one()
        finally:
            for unfinished in (reporter, *running):
                unfinished.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        earlier = f", {self._num_done_before} of them {self._done_before}" if self._num_done_before else ""
        click.echo(f"{self._num_done - self._num_failed} done{earlier}; {self._num_failed} failed", err=True)
        return self._num_failed

    async def _run_with_retries(self, job: Job) -> Result:
        delay = _FIRST_RETRY_SECONDS
        first_failure_time = 0.0
        while True:
            try:
                return await job.run()
            except TryLater as error:
                now = time.monotonic()
                first_failure_time = first_failure_time or now
                if now - max(first_failure_time, self._last_result_time) > _RETRY_TIMEOUT_SECONDS:
                    raise click.ClickException(f"{error}; run the same command again to go on") from None
            await asyncio.sleep(delay)
            delay = min(2 * delay, _MAX_RETRY_SECONDS)

    def _count(self, result: Result) -> None:
        self._num_done += 1
        self._num_failed += bool(result["error"])
        self._last_result_time = time.monotonic()
        description = f"{self._num_failed} failed" if self._num_failed else ""
        self._bar.update(self._bar_task, advance=1, description=description)

    async def _report_without_terminal(self) -> None:
        while self._bar.disable:
            await asyncio.sleep(_LOG_INTERVAL_SECONDS)
            line = f"{self._num_done} of {self._num_jobs}, {self._num_failed} failed"
            if num_new := self._num_done - self._num_done_before:
                seconds = (time.monotonic() - self._start_time) / num_new * (self._num_jobs - self._num_done)
                line += f", {timedelta(seconds=round(seconds))} left"
            click.echo(line, err=True)
