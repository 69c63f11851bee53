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

from triptych.core.admission import Admission
from triptych.core.api_keys import ApiKeys
from triptych.core.errors import StartupError
from triptych.core.ports import join_address, listen
from triptych.core.settings import Settings
from triptych.core.tls import Certificate
from triptych.rpc.interceptor import CallInterceptor

logger = logging.getLogger(__name__)

_HEALTH_SECONDS = 0.1
_GRACE_SECONDS = 1.0
_MAX_PROBE_BYTES = 4096


def require_free_port(settings: Settings, *, public: bool = False) -> None:
    """So that a busy port is reported before the model is loaded, not after."""
    if public or not settings.uds:
        listen(settings.host, settings.grpc_port, "--grpc-port").close()


class Server:
    def __init__(self, settings: Settings, *, public: bool = False) -> None:
        """The public server always has a port, and tells callers their request ids."""
        admission = Admission(settings.max_concurrent_requests, settings.max_queued_bytes)
        interceptor = CallInterceptor(admission, ApiKeys(settings.api_key), echoes_ids=public)
        self.grpc = _make_server(settings.max_request_bytes, interceptor)
        self._servers = [self.grpc]
        if settings.uds:
            self.address = _bind(self.grpc, f"unix:{settings.uds}")
        if public or not settings.uds:
            address = join_address(settings.host, settings.grpc_port)
            self.address = _bind(self.grpc, address, Certificate.of(settings))
        if settings.grpc_health_port:
            self._servers.append(_make_server(_MAX_PROBE_BYTES))
            _bind(self._servers[-1], join_address(settings.host, settings.grpc_health_port))

    async def run(self, protos: Sequence[FileDescriptor], is_ready: Callable[[], bool]) -> None:
        """Serves what was added to `grpc`, which `protos` describe, until SIGTERM or SIGINT."""
        names = [service.full_name for file in protos for service in file.services_by_name.values()]
        checks = health.aio.HealthServicer()
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            own = names if server is self.grpc else []
            reflection.enable_server_reflection([*own, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

        async def report(ready: bool) -> None:
            statuses = health_pb2.HealthCheckResponse
            for name in ("", *names):
                await checks.set(name, statuses.SERVING if ready else statuses.NOT_SERVING)

        stop, ready = asyncio.Event(), False
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await report(ready)
        for server in self._servers:
            await server.start()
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
        await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in self._servers))


def _make_server(max_message_bytes: int, *interceptors: CallInterceptor) -> Any:
    options = [
        ("grpc.max_receive_message_length", max_message_bytes),
        # gRPC would otherwise share a busy port with its owner, and take half the calls.
        ("grpc.so_reuseport", 0),
    ]
    return grpc.aio.server(interceptors=interceptors, options=options)


def _bind(server: Any, address: str, certificate: Certificate | None = None) -> str:
    try:
        if certificate:
            server.add_secure_port(address, grpc.ssl_server_credentials([certificate.key_and_chain()]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}") from None
    return address
