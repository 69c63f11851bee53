"""Starts a gateway."""

import asyncio
import contextlib
import logging
import signal
import socket
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from triptych.core.errors import StartupError
from triptych.core.ports import join_address, listen
from triptych.core.settings import Settings
from triptych.core.tls import Certificate
from triptych.gateway.app import make_app, make_health_app
from triptych.gateway.backends import Backends
from triptych.gateway.metrics import Scraper

logger = logging.getLogger(__name__)

_MEETING_SECONDS = _PARTING_SECONDS = 1


@dataclass(frozen=True)
class Listeners:
    api: socket.socket
    certificate: Certificate | None
    health: socket.socket | None


def load(settings: Settings) -> Listeners:
    if not settings.tokenizer_address:
        raise StartupError("give --tokenizer-address, once for each model")
    health = listen(settings.host, settings.health_port, "--health-port") if settings.health_port else None
    return Listeners(listen(settings.host, settings.port, "--port"), Certificate.of(settings), health)


async def serve(settings: Settings, listeners: Listeners) -> None:
    backends, scraper, certificate = Backends(settings), Scraper(settings), listeners.certificate
    tls = {"ssl_certfile": certificate.chain_file, "ssl_keyfile": certificate.key_file} if certificate else {}
    api = _Server(make_app(backends, scraper, settings), settings, **tls)
    probes = _Server(make_health_app(backends, scraper), settings)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _stop, api, backends, number)
    watching = asyncio.create_task(backends.replicas.watch())
    # Connections wait meanwhile, so that a new gateway refuses none for not knowing its models yet.
    await backends.meet(_MEETING_SECONDS)
    logger.info("listening on http%s://%s", "s" if tls else "", join_address(settings.host, settings.port))
    async with asyncio.TaskGroup() as tasks:
        if listeners.health:
            tasks.create_task(probes.serve([listeners.health]))
        await api.serve([listeners.api])
        if cut_off := api.server_state.tasks:
            await asyncio.wait(cut_off, timeout=_PARTING_SECONDS)
        # Only now, so that a drain can be scraped.
        probes.should_exit = probes.force_exit = True
    watching.cancel()


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings, **options: Any) -> None:
        # httptools drops the body of a request that offers an upgrade to HTTP/2, as Java's clients do.
        options |= {"http": "h11", "lifespan": "off", "timeout_graceful_shutdown": settings.drain_timeout}
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, **options))

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()


def _stop(server: _Server, backends: Backends, number: int) -> None:
    """SIGTERM lets the requests under way finish. SIGINT, or a second signal, does not."""
    server.force_exit = server.should_exit or number == signal.SIGINT
    server.should_exit = backends.is_draining = True
    if server.force_exit:
        for connection in list(server.server_state.connections):
            connection.transport.abort()
