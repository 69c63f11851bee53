"""Starts a gateway."""

import asyncio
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

logger = logging.getLogger(__name__)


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
    backends, certificate = Backends(settings), listeners.certificate
    tls = {"ssl_certfile": certificate.chain_file, "ssl_keyfile": certificate.key_file} if certificate else {}
    servers = {listeners.api: _server(make_app(backends, settings), **tls)}
    if listeners.health:
        servers[listeners.health] = _server(make_health_app(backends))
    # uvicorn raises the signal again once it has stopped. That stops the other server, but must not end us
    # before traces are flushed.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    logger.info("listening on http%s://%s", "s" if tls else "", join_address(settings.host, settings.port))
    await asyncio.gather(*(server.serve([listener]) for listener, server in servers.items()))


def _server(app: ASGIApp, **options: Any) -> uvicorn.Server:
    # httptools drops the body of a request that offers an upgrade to HTTP/2, as Java's clients do.
    options |= {"http": "h11", "lifespan": "off", "timeout_graceful_shutdown": 1}
    return uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, **options))
