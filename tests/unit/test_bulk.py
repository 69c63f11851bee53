"""The result file from which a run goes on, and the runner that keeps a server busy."""

import asyncio
import json
import tracemalloc

import click
import pytest

from triptych.cli.bulk import jobs
from triptych.cli.bulk.jobs import Job, JobRunner, TryLater
from triptych.cli.bulk.result_file import ResultFile


def make_jobs(count, ran, failing=()):
    for index in range(count):

        async def run(index=index):
            ran.append(index)
            return {"error": {"message": "no"} if index in failing else None}

        yield Job(f"job-{index}", run)


def run_to_file(path, count, failing=()):
    """Returns the indices of the jobs that ran."""
    ran = []
    with ResultFile(path, (job.id for job in make_jobs(count, ran))) as results:
        asyncio.run(results.run(make_jobs(count, ran, failing), max_concurrency=2))
    return ran


def test_a_file_that_was_cut_at_any_byte_is_completed_once(tmp_path):
    path = tmp_path / "out.jsonl"
    run_to_file(path, 3)
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        assert run_to_file(path, 3) == [0, 1, 2][whole[:length].count(b"\n") :]
        assert path.read_bytes() == whole


def test_only_failures_run_again(tmp_path):
    path = tmp_path / "out.jsonl"
    run_to_file(path, 3, failing=[1])
    assert run_to_file(path, 3) == [1]
    assert [json.loads(line)["error"] for line in path.read_text().splitlines()] == [None] * 3
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"id": "abc", "name": "mine"}', "is not a result"),
        ("my notes", "is not a result"),
        ('{"custom_id": "a", "body": {}}\n', "is not a result"),
        ('{"id": "other", "error": null}\n', "has changed or is gone"),
    ],
)
def test_a_file_with_anything_else_is_left_alone(tmp_path, text, problem):
    path = tmp_path / "out.jsonl"
    path.write_text(text)
    with pytest.raises(click.ClickException, match=problem):
        run_to_file(path, 1)
    assert path.read_text() == text


def test_two_runs_cannot_write_one_file(tmp_path):
    path = tmp_path / "out.jsonl"
    run_to_file(path, 1, failing=[0])
    with ResultFile(path, ["job-0"]), pytest.raises(click.ClickException, match="another run"):
        run_to_file(path, 1)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_jobs(tmp_path):
    async def succeed():
        return {"error": None}

    def peak_bytes(count):
        tracemalloc.start()
        with ResultFile(tmp_path / str(count), map(str, range(count))) as results:
            asyncio.run(results.run((Job(str(index), succeed) for index in range(count)), 8))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert peak_bytes(500) + 200_000 > peak_bytes(20_000)


async def test_a_busy_server_is_tried_again_and_one_that_stays_away_stops_the_run(monkeypatch):
    monkeypatch.setattr(jobs, "_FIRST_RETRY_SECONDS", 0)
    outcomes = iter([TryLater("full"), TryLater("full"), {"error": None}])

    async def run():
        outcome = next(outcomes, TryLater("gone"))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    results = []
    await JobRunner(1, 0, 1).run([Job("a", run)], lambda _, result: results.append(result))
    monkeypatch.setattr(jobs, "_RETRY_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(click.ClickException, match="gone; run the same command again"):
        await JobRunner(1, 0, 1).run([Job("b", run)], lambda _, result: results.append(result))
    assert results == [{"error": None}]
