"""A JSON Lines file of results, which is also the record from which a run that was killed goes on.

Each line has its job's `id`. A new run keeps the lines that succeeded, and runs the other jobs again.
The ids are held in a temporary SQLite database, so that memory does not grow with the number of jobs.
"""

import fcntl
import json
import os
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

import click

from triptych.cli.bulk.jobs import Job, JobRunner, Result

_LINE_START = b'{"id": "'


class ResultFile(ExitStack):
    """The output of one run. With no path, or one that is not a regular file, nothing is resumed."""

    def __init__(self, path: Path | None, job_ids: Iterable[str]) -> None:
        """Raises a click error, and changes nothing, if the file holds anything but these jobs' results."""
        super().__init__()
        self._ids = self.enter_context(closing(sqlite3.connect("")))
        self._ids.execute("CREATE TABLE jobs (id TEXT PRIMARY KEY, is_done DEFAULT 0) WITHOUT ROWID")
        self._ids.executemany("INSERT OR IGNORE INTO jobs (id) VALUES (?)", ((each,) for each in job_ids))
        self._name = path or "the output"
        self._file = sys.stdout.buffer
        if not path or str(path) == "-":
            return
        try:
            if path.exists() and not path.is_file():
                self._file = self.enter_context(path.open("ab"))
            else:
                self._file = self._open_locked(path)
                self._resume(path.resolve())
        except OSError as error:
            raise click.ClickException(f"cannot write {path}: {error.strerror}") from None

    async def run(
        self,
        jobs: Iterable[Job],
        max_concurrency: int,
        on_result: Callable[[Job, Result], None] | None = None,
    ) -> int:
        """Runs the jobs that have no result yet, and appends their results. Returns how many failed."""
        num_jobs, num_done = self._ids.execute("SELECT count(*), total(is_done) FROM jobs").fetchone()
        pending = (job for job in jobs if not self._is_done(job.id))
        return await JobRunner(num_jobs, int(num_done), max_concurrency).run(
            pending, on_result or self._append
        )

    def _append(self, job: Job, result: Result) -> None:
        try:
            # ASCII only, since some readers end a line at U+2028 and the like.
            self._file.write(json.dumps({"id": job.id} | result).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise click.ClickException(f"cannot write {self._name}: {error.strerror}") from None

    def _is_done(self, job_id: str) -> bool:
        return bool(self._ids.execute("SELECT 1 FROM jobs WHERE id = ? AND is_done", (job_id,)).fetchone())

    def _open_locked(self, path: Path) -> BinaryIO:
        file = self.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise click.ClickException(f"another run is writing {path}") from None
        return file

    def _resume(self, path: Path) -> None:
        """Marks the jobs that the file has results of, and takes failures and a cut-off line out of it."""
        is_clean = True
        for number, (line, job_id) in enumerate(_read_lines(path), start=1):
            if not job_id:
                is_clean = False
            elif not self._ids.execute("UPDATE jobs SET is_done = 1 WHERE id = ?", (job_id,)).rowcount:
                result = json.loads(line)
                subject = result.get("custom_id") or result.get("file") or result.get("text")
                raise click.ClickException(
                    f"line {number} of {path} answers {subject!r:.100}, whose input, options or model "
                    "has changed or is gone; "
                    "delete that line or the file, or write to another file"
                )
        if is_clean:
            return
        # The old file stays whole until the new one replaces it.
        partial_path = path.with_name(f".{path.name}.partial")
        self._file = self._open_locked(partial_path)
        self._file.truncate(0)
        self._file.writelines(line for line, job_id in _read_lines(path) if job_id)
        self._file.flush()
        os.fsync(self._file)
        partial_path.chmod(path.stat().st_mode)
        partial_path.replace(path)


def _read_lines(path: Path) -> Iterator[tuple[bytes, str | None]]:
    """Yields each line of a result file with its id, or with None if it is blank, cut off or a failure."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                result = json.loads(line)
                job_id = None if result["error"] or not line.endswith(b"\n") else str(result["id"])
            except (ValueError, KeyError, TypeError) as error:
                is_cut_off = not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])
                if line.strip() and not (is_cut_off and isinstance(error, ValueError)):
                    problem = f"line {number} of {path} is not a result of this command"
                    raise click.ClickException(f"{problem}, so the file is left as it is") from None
                job_id = None
            yield line, job_id
