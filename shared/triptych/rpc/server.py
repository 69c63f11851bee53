"""A gRPC server with health and reflection, which runs until it is told to stop."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from triptych.core.errors import StartupError
from triptych.core.ports import join_address, listen
from triptych.core.settings import Settings
from triptych.rpc.channels import MESSAGE_LIMITS
from triptych.rpc.interceptor import CallInterceptor

logger = logging.getLogger(__name__)

_HEALTH_SECONDS = 0.1
_GRACE_SECONDS = 1.0


def require_free_port(settings: Settings) -> None:
    """So that a busy port is reported before the model is loaded, not after."""
    if not settings.uds:
        listen(settings.host, settings.grpc_port, "--grpc-port").close()


class Server:
    def __init__(self, settings: Settings) -> None:
        self.address = (
            f"unix:{settings.uds}" if settings.uds else join_address(settings.host, settings.grpc_port)
        )
        self.grpc: Any = grpc.aio.server(
            interceptors=[CallInterceptor(settings.max_concurrent_requests)],
            # gRPC would otherwise share a busy port with its owner, and take half the calls.
            options=[*MESSAGE_LIMITS, ("grpc.so_reuseport", 0)],
        )

    async def run(self, protos: Sequence[FileDescriptor], is_ready: Callable[[], bool]) -> None:
        """Serves what was added to `grpc`, which `protos` describe, until SIGTERM or SIGINT."""
        names = [service.full_name for file in protos for service in file.services_by_name.values()]
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, self.grpc)
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self.grpc)
        try:
            self.grpc.add_insecure_port(self.address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {self.address}") from None

        async def report(ready: bool) -> None:
            statuses = health_pb2.HealthCheckResponse
            for name in ("", *names):
                await checks.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

        stop, ready = asyncio.Event(), False
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await report(ready)
        await self.grpc.start()
        while not stop.is_set():
            if ready != is_ready():
                ready = not ready
                logger.log(
                    logging.INFO if ready else logging.WARNING,
                    "%s",
                    f"serving on {self.address}" if ready else "not ready",
                )
                await report(ready)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _HEALTH_SECONDS)
        await checks.enter_graceful_shutdown()
        await self.grpc.stop(_GRACE_SECONDS)
