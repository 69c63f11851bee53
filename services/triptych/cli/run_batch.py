"""`triptych run-batch`: sends the requests of a batch file to a running server, or to one that it starts."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, aclosing
from dataclasses import replace
from pathlib import Path
from typing import IO

import click
import httpx
import uvloop

from triptych.cli.bulk.batch_file import BatchFile
from triptych.cli.bulk.inputs import TextLines
from triptych.cli.bulk.result_file import ResultFile
from triptych.cli.launcher import running_services
from triptych.cli.service_process import ServiceProcess
from triptych.core.http_clients import HttpClients
from triptych.core.ports import find_free_ports, join_address, reachable_host
from triptych.core.redaction import redact
from triptych.core.settings import Settings

_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 10
_RESTART_POLL_SECONDS = 0.5


def run_batch(
    server: Settings,
    models: list[Settings],
    *,
    input_file: IO[bytes],
    output_file: Path,
    base_url: str | None,
    max_concurrency: int,
) -> None:
    """Runs the requests that `output_file` has no results of. With `models`, it starts a server for them."""
    if models and base_url:
        raise click.UsageError("give a model to start or the --base-url of a running server, not both")
    if models:
        server, models = _make_private(server, models)
    base_url = base_url or f"http://{join_address(reachable_host(server.host), server.port)}"
    if "://" not in base_url:
        base_url = f"http://{base_url}"
    clients = HttpClients(base_url, server.api_key[0] if server.api_key else None)
    model_names = [name for model in models for name in model.model_names]
    model_names = model_names or uvloop.run(_list_models(clients, base_url))
    with ExitStack() as stack:
        lines = stack.enter_context(TextLines(input_file))
        batch = stack.enter_context(BatchFile(lines, clients, server, model_names))
        results = stack.enter_context(ResultFile(output_file, (job.id for job in batch.jobs())))
        processes = stack.enter_context(running_services(server, models)) if models else []

        async def run() -> None:
            supervisor = asyncio.create_task(_restart_dead(processes))
            async with aclosing(clients):
                await results.run(batch.jobs(), max_concurrency)
            supervisor.cancel()

        uvloop.run(run())


def _make_private(server: Settings, models: list[Settings]) -> tuple[Settings, list[Settings]]:
    """Returns settings under which the server takes free ports, and no request but this command's."""
    port = find_free_ports(_LOOPBACK, 1 + len(models))
    key = secrets.token_hex()

    def make_private(settings: Settings) -> Settings:
        settings = replace(settings, host=_LOOPBACK, port=port, grpc_port=port + 1, api_key=(key,))
        return replace(settings, health_port=None, grpc_health_port=None, ssl_certfile=None, ssl_keyfile=None)

    return make_private(server), list(map(make_private, models))


async def _list_models(clients: HttpClients, base_url: str) -> list[str]:
    """Returns the names that a running server serves, or raises a click error."""
    try:
        async with aclosing(clients):
            with clients.borrow() as client:
                response = await client.get("/v1/models", timeout=_CONNECT_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL):
        raise click.ClickException(
            f"no server answers at {redact(base_url)}; give its --base-url, or a --model to start one"
        ) from None
    if response.status_code != 200:
        advice = "give its --api-key" if response.status_code == 401 else "check --base-url"
        raise click.ClickException(
            f"{redact(base_url)} answers /v1/models with {response.status_code}; {advice}"
        )
    return [model["id"] for model in response.json()["data"]]


async def _restart_dead(processes: Sequence[ServiceProcess]) -> None:
    while processes:
        for process in processes:
            process.restart_if_dead()
        await asyncio.sleep(_RESTART_POLL_SECONDS)
