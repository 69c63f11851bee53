"""Starts a gateway."""

import logging
import signal
import socket

import uvicorn

from triptych.core.errors import StartupError
from triptych.core.ports import join_address, listen
from triptych.core.settings import Settings
from triptych.gateway.app import make_app
from triptych.gateway.backends import Backends

logger = logging.getLogger(__name__)


def load(settings: Settings) -> socket.socket:
    if not settings.tokenizer_address:
        raise StartupError("give --tokenizer-address, once for each model")
    return listen(settings.host, settings.port, "--port")


async def serve(settings: Settings, listener: socket.socket) -> None:
    app = make_app(Backends(settings.tokenizer_address))
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1
    )
    # uvicorn raises the signal again once it has stopped, which would end us before traces are flushed.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    logger.info("listening on http://%s", join_address(settings.host, settings.port))
    await uvicorn.Server(config).serve([listener])
