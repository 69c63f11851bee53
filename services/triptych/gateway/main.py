"""The gateway's entry point: `load` binds the ports, and `serve` runs the HTTP servers until a signal."""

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
from triptych.core.limits import MAX_WEBSOCKET_MESSAGE_BYTES
from triptych.core.ports import join_address, listen
from triptych.core.settings import Settings
from triptych.core.tls import Certificate
from triptych.gateway.app import build_app, build_health_app
from triptych.gateway.metrics import MetricsScraper
from triptych.gateway.paced_connection import PacedConnection
from triptych.gateway.remote_models import RemoteModels

logger = logging.getLogger(__name__)

_DISCOVERY_SECONDS = 1
"""How long a new gateway waits for its tokenizers to answer before it accepts connections."""
_CANCELLED_REQUEST_SECONDS = 1
"""How long the requests that a shutdown cancels have to send their error."""


@dataclass(frozen=True)
class Listeners:
    """The bound sockets of `--port` and `--health-port`, and the TLS certificate of the former."""

    api: socket.socket
    certificate: Certificate | None
    health: socket.socket | None


def load(settings: Settings) -> Listeners:
    """Binds the ports and checks the certificate, or raises `StartupError`."""
    if not settings.tokenizer_address:
        raise StartupError("give --tokenizer-address, once for each model")
    health = listen(settings.host, settings.health_port, "--health-port") if settings.health_port else None
    api = listen(settings.host, settings.port, "--port")
    return Listeners(api=api, certificate=Certificate.from_settings(settings), health=health)


async def serve(settings: Settings, listeners: Listeners) -> None:
    """Serves HTTP until a signal has come and the requests in flight have finished or been cancelled."""
    models = RemoteModels(settings)
    scraper = MetricsScraper(settings)
    api_server = _HttpServer(build_app(models, scraper, settings), settings, listeners.certificate)
    health_server = _HttpServer(build_health_app(models, scraper), settings)
    loop = asyncio.get_running_loop()
    for signum in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signum, _handle_signal, signum, api_server, models)

    watch_task = asyncio.create_task(models.replicas.watch())
    # Connections queue meanwhile, so that a new gateway refuses none for not knowing its models yet.
    await models.wait_for_tokenizers(_DISCOVERY_SECONDS)
    scheme = "https" if listeners.certificate else "http"
    logger.info("listening on %s://%s", scheme, join_address(settings.host, settings.port))
    async with asyncio.TaskGroup() as tasks:
        if listeners.health:
            tasks.create_task(health_server.serve([listeners.health]))
        await api_server.serve([listeners.api])
        if cancelled_requests := api_server.server_state.tasks:
            await asyncio.wait(cancelled_requests, timeout=_CANCELLED_REQUEST_SECONDS)
        # The health server stops last, so that metrics can be scraped during the drain.
        health_server.should_exit = True
        health_server.force_exit = True
    watch_task.cancel()


class _HttpServer(uvicorn.Server):
    """A uvicorn server that leaves signals to `_handle_signal`, since one process runs two servers."""

    def __init__(self, app: ASGIApp, settings: Settings, certificate: Certificate | None = None) -> None:
        config = uvicorn.Config(
            app,
            http=PacedConnection,
            ws_max_size=MAX_WEBSOCKET_MESSAGE_BYTES,
            # A message of 16 kB could inflate to the largest size, and audio hardly compresses.
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=settings.drain_timeout,  # type: ignore[arg-type]
            ssl_certfile=certificate.chain_file if certificate else None,
            ssl_keyfile=certificate.key_file if certificate else None,
        )
        super().__init__(config)

    def capture_signals(self) -> Any:
        return contextlib.nullcontext()


def _handle_signal(signum: int, server: _HttpServer, models: RemoteModels) -> None:
    """Starts the shutdown. SIGTERM lets requests finish, while SIGINT or a second signal aborts them."""
    server.force_exit = server.should_exit or signum == signal.SIGINT
    server.should_exit = True
    models.is_draining = True
    if server.force_exit:
        for connection in list(server.server_state.connections):
            connection.transport.abort()
