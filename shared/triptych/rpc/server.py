"""The gRPC server of a stage, with health checks, reflection and a graceful drain on SIGTERM."""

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
from triptych.rpc.channels import PROBE_SECONDS, keepalive_options
from triptych.rpc.interceptor import CallInterceptor
from triptych.telemetry import metrics

logger = logging.getLogger(__name__)

LIVENESS = "liveness"
"""The health check name that is SERVING while the process works, whether or not it is ready."""
IN_USE = "in-use"
"""The health check name that is SERVING once a tokenizer that has all its stages can use this replica."""
_HEALTH_POLL_SECONDS = 0.1
_UNREADY_POLL_SECONDS = 0.02
_MIN_DRAIN_SECONDS = 2.5 * PROBE_SECONDS
"""How long a draining server stays even with no calls, so that its clients' probes see the drain."""
_CLIENT_KEEPALIVE_SECONDS = 60
_STOP_GRACE_SECONDS = 1.0
"""How long the calls that remain after a drain may run before gRPC cancels them."""
_MAX_HEALTH_REQUEST_BYTES = 4096


def require_free_port(settings: Settings, *, public: bool = False) -> None:
    """Raises `StartupError` if a port of the `Server` is in use, so that it is known before a model loads."""
    if public or not settings.uds:
        listen(settings.host, settings.grpc_port, "--grpc-port").close()
    if settings.metrics_port:
        listen(settings.host, settings.metrics_port, "--metrics-port").close()


class Server:
    """A stage's gRPC server. Add servicers to `grpc`, then await `run`."""

    def __init__(
        self, settings: Settings, *, public: bool = False, get_progress: Callable[[], int] = lambda: 0
    ) -> None:
        """Binds the server's addresses.

        The `public` server is the tokenizer's. It listens on `--grpc-port` even if it has a Unix socket,
        and refuses new calls late in a drain. `get_progress` is for the `Watchdog`.
        """
        self.admission = Admission(settings.max_concurrent_requests, settings.max_queued_bytes)
        self.watchdog = Watchdog(settings.step_timeout, get_progress)
        self.is_draining = False
        self._settings = settings
        self._is_public = public
        self._health = health.aio.HealthServicer()
        self._earliest_exit = math.inf
        """The monotonic time before which a draining server does not stop, even with no calls."""
        self._latest_exit = math.inf
        """The monotonic time at which the server stops, even with calls."""

        interceptor = CallInterceptor(self.admission, ApiKeys(settings.api_key), settings if public else None)
        self.grpc = _make_server(settings.max_request_bytes, interceptor)
        """The `grpc.aio.Server` that serves the stage's own services."""
        self._servers = [self.grpc]
        if settings.uds:
            self.address = f"unix:{settings.uds}"
            _bind(self.grpc, self.address)
        if public or not settings.uds:
            self.address = join_address(settings.host, settings.grpc_port)
            _bind(self.grpc, self.address, Certificate.from_settings(settings))
        if settings.grpc_health_port:
            health_server = _make_server(_MAX_HEALTH_REQUEST_BYTES)
            _bind(health_server, join_address(settings.host, settings.grpc_health_port))
            self._servers.append(health_server)

    async def run(self, protos: Sequence[FileDescriptor], is_ready: Callable[[], bool]) -> None:
        """Serves until a signal stops or drains the server. Raises `StartupError` if the watchdog fires.

        `protos` describe the services that were added to `grpc`. `is_ready` is polled for their health.
        """
        service_names = [service.full_name for file in protos for service in file.services_by_name.values()]
        await self._start(service_names)

        was_ready = False
        while self.watchdog.is_healthy and not self._update_drain():
            ready = is_ready() and not self.is_draining
            if ready != was_ready:
                was_ready = ready
                await self._set_readiness(service_names, ready)
                if ready:
                    logger.info("serving on %s", self.address)
                elif not self.is_draining:
                    logger.warning("not ready")
            await asyncio.sleep(_HEALTH_POLL_SECONDS if ready else _UNREADY_POLL_SECONDS)

        await self._health.enter_graceful_shutdown()
        is_stuck = not self.watchdog.is_healthy
        grace_seconds = 0 if is_stuck else _STOP_GRACE_SECONDS
        await asyncio.gather(*(server.stop(grace_seconds) for server in self._servers))
        if is_stuck:
            # Only exiting frees a stuck thread, and clients resume elsewhere once their calls end.
            raise StartupError(self.watchdog.fatal_error or "a step has made no progress for --step-timeout")

    async def mark_in_use(self) -> None:
        """Makes the `IN_USE` health check pass."""
        await self._health.set(IN_USE, HealthCheckResponse.SERVING)

    def extend_drain(self) -> None:
        """Keeps a draining server up long enough for clients to probe it again and say if they need it."""
        self._earliest_exit = time.monotonic() + _MIN_DRAIN_SECONDS

    async def _start(self, service_names: Sequence[str]) -> None:
        """Adds health checks, reflection, signal handlers and metrics, and starts to listen as not ready."""
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            own_names = service_names if server is self.grpc else []
            reflection.enable_server_reflection(
                [*own_names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
            )
        for signum in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signum, self._handle_signal, signum)
        await self._set_readiness(service_names, ready=False)
        await self._health.set(LIVENESS, HealthCheckResponse.SERVING)
        await self._health.set(IN_USE, HealthCheckResponse.NOT_SERVING)
        metrics.publish_requests(self.admission)
        metrics.publish_busy_seconds(time.process_time if self._is_public else self.watchdog.busy_seconds)
        if self._settings.metrics_port:
            metrics.serve_metrics(self._settings.host, self._settings.metrics_port)
        for server in self._servers:
            await server.start()

    async def _set_readiness(self, service_names: Sequence[str], ready: bool) -> None:
        """Sets the health of each service, and that of the whole server, whose name is empty."""
        status = HealthCheckResponse.SERVING if ready else HealthCheckResponse.NOT_SERVING
        for name in ("", *service_names):
            await self._health.set(name, status)

    def _handle_signal(self, signum: int) -> None:
        """Starts a drain on SIGTERM. SIGINT or a second signal stops the server at once."""
        if signum == signal.SIGINT or self.is_draining:
            self._latest_exit = 0
            return
        logger.info("draining %d calls", self.admission.num_requests)
        self.is_draining = True
        self._latest_exit = time.monotonic() + self._settings.drain_timeout
        self.extend_drain()

    def _update_drain(self) -> bool:
        """Closes the public server to new calls once clients know of a drain. Returns whether to stop."""
        now = time.monotonic()
        clients_know = self.is_draining and now > self._earliest_exit
        self.admission.is_closed = clients_know and self._is_public
        is_drained = clients_know and not self.admission.num_requests
        return is_drained or now > self._latest_exit


def _make_server(max_message_bytes: int, *interceptors: CallInterceptor) -> Any:
    """Creates a `grpc.aio.Server` that is not yet bound to an address."""
    options = [
        ("grpc.max_receive_message_length", max_message_bytes),
        # With SO_REUSEPORT, gRPC would bind a port that is in use and take half of its owner's calls.
        ("grpc.so_reuseport", 0),
        # Clients may ping as often as they like.
        ("grpc.http2.max_ping_strikes", 0),
        *keepalive_options(interval=_CLIENT_KEEPALIVE_SECONDS, timeout=_CLIENT_KEEPALIVE_SECONDS),
    ]
    return grpc.aio.server(interceptors=interceptors, options=options)


def _bind(server: Any, address: str, certificate: Certificate | None = None) -> None:
    """Makes `server` listen on `address`, with TLS if there is a certificate, or raises `StartupError`."""
    try:
        if certificate:
            server.add_secure_port(address, grpc.ssl_server_credentials([certificate.key_and_chain()]))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}") from None
