"""A gRPC server with health and reflection, which runs until it is told to stop."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from triptych.core.admission import Admission
from triptych.core.api_keys import ApiKeys
from triptych.core.errors import StartupError
from triptych.core.ports import join_address, listen
from triptych.core.settings import Settings
from triptych.core.tls import Certificate
from triptych.core.watchdog import Watchdog
from triptych.rpc.channels import PROBE_SECONDS, ping_options
from triptych.rpc.interceptor import CallInterceptor
from triptych.telemetry import metrics

logger = logging.getLogger(__name__)

LIVENESS = "liveness"
"""The name under which the health service says whether the process works, ready or not."""
IN_USE = "in-use"
"""Likewise, whether a tokenizer that has all its stages has taken this one up."""
_HEALTH_SECONDS = 0.1
_LINGER_SECONDS = 2.5 * PROBE_SECONDS
_CALLER_PING_SECONDS = 60
_GRACE_SECONDS = 1.0
_MAX_PROBE_BYTES = 4096


def require_free_port(settings: Settings, *, public: bool = False) -> None:
    """So that a busy port is reported before the model is loaded, not after."""
    if public or not settings.uds:
        listen(settings.host, settings.grpc_port, "--grpc-port").close()
    if settings.metrics_port:
        listen(settings.host, settings.metrics_port, "--metrics-port").close()


class Server:
    def __init__(self, settings: Settings, *, public: bool = False) -> None:
        """The public server always has a port, and tells callers their request ids."""
        self.admission = Admission(settings.max_concurrent_requests, settings.max_queued_bytes)
        self.watchdog, self.is_draining = Watchdog(settings.step_timeout), False
        self._settings, self._is_public, self._checks = settings, public, health.aio.HealthServicer()
        self._stay_until = self._leave_by = math.inf
        interceptor = CallInterceptor(self.admission, ApiKeys(settings.api_key), echoes_ids=public)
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
        """Serves what was added to `grpc`, which `protos` describe, until it is stopped or has drained."""
        names = [service.full_name for file in protos for service in file.services_by_name.values()]
        checks = self._checks
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            own = names if server is self.grpc else []
            reflection.enable_server_reflection([*own, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

        async def report(ready: bool) -> None:
            for name in ("", *names):
                await checks.set(
                    name, HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING
                )

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        await report(ready := False)
        await checks.set(LIVENESS, HealthCheckResponse.SERVING)
        await checks.set(IN_USE, HealthCheckResponse.NOT_SERVING)
        self._serve_metrics()
        for server in self._servers:
            await server.start()
        while self.watchdog.healthy and not self._may_leave():
            if ready != (is_ready() and not self.is_draining):
                await report(ready := not ready)
                if ready:
                    logger.info("serving on %s", self.address)
                elif not self.is_draining:
                    logger.warning("not ready")
            await asyncio.sleep(_HEALTH_SECONDS)
        await checks.enter_graceful_shutdown()
        is_stuck = not self.watchdog.healthy
        await asyncio.gather(*(server.stop(0 if is_stuck else _GRACE_SECONDS) for server in self._servers))
        if is_stuck:
            # Nothing else frees a thread that is stuck, and callers resume elsewhere once their calls end.
            raise StartupError(
                self.watchdog.cause_of_death or "a step has run for longer than --step-timeout"
            )

    async def take_up(self) -> None:
        await self._checks.set(IN_USE, HealthCheckResponse.SERVING)

    def linger(self) -> None:
        """Gives callers the time to learn of a drain, or to say that they still need this replica."""
        self._stay_until = time.monotonic() + _LINGER_SECONDS

    def _stop(self, number: int) -> None:
        if number == signal.SIGINT or self.is_draining:
            self._leave_by = 0
            return
        logger.info("draining %d calls", self.admission.requests)
        self.is_draining, self._leave_by = True, time.monotonic() + self._settings.drain_timeout
        self.linger()

    def _may_leave(self) -> bool:
        has_lingered = self.is_draining and time.monotonic() > self._stay_until
        self.admission.is_closed = has_lingered and self._is_public
        return time.monotonic() > self._leave_by or (has_lingered and not self.admission.requests)

    def _serve_metrics(self) -> None:
        metrics.publish_requests(self.admission)
        if self._settings.metrics_port:
            metrics.serve_metrics(self._settings.host, self._settings.metrics_port)


def _make_server(max_message_bytes: int, *interceptors: CallInterceptor) -> Any:
    options = [
        ("grpc.max_receive_message_length", max_message_bytes),
        # gRPC would otherwise share a busy port with its owner, and take half the calls.
        ("grpc.so_reuseport", 0),
        # Callers ping as often as they like.
        ("grpc.http2.max_ping_strikes", 0),
        *ping_options(_CALLER_PING_SECONDS, _CALLER_PING_SECONDS),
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
