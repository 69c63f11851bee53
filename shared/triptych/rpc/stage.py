"""The `StageService` that the tokenizer, the encoder and the decoder all serve: their status and metrics."""

from collections.abc import Callable

from triptych.core.settings import Settings
from triptych.internal.v1 import stage_pb2, stage_pb2_grpc
from triptych.rpc.server import Server
from triptych.telemetry import metrics


class StageServicer(stage_pb2_grpc.StageServiceServicer):
    """Answers the probes of a stage's clients, and the gateway's scrapes of its metrics."""

    def __init__(
        self,
        server: Server,
        stage: str,
        revision: str,
        settings: Settings,
        counters: Callable[[], dict[str, int]],
    ) -> None:
        """`revision` identifies the weights. `counters` returns the stage's statistics for each status."""
        self._server = server
        self._stage = stage
        self._revision = revision
        self._dtype = settings.requested_dtype
        self._counters = counters

    def add_to_server(self) -> None:
        """Registers this servicer with the server that it reports on."""
        stage_pb2_grpc.add_StageServiceServicer_to_server(self, self._server.grpc)

    async def GetStatus(
        self, request: stage_pb2.GetStatusRequest, context: object
    ) -> stage_pb2.GetStatusResponse:
        """Returns the stage's identity, health and load, and records whether the client depends on it."""
        server = self._server
        if request.needed:
            server.extend_drain()
        if request.in_use:
            await server.mark_in_use()
        return stage_pb2.GetStatusResponse(
            stage=self._stage,
            revision=self._revision,
            dtype=self._dtype,
            healthy=server.watchdog.is_healthy,
            draining=server.is_draining,
            calls=server.admission.num_requests,
            counters=self._counters(),
        )

    async def GetMetrics(
        self, request: stage_pb2.GetMetricsRequest, context: object
    ) -> stage_pb2.GetMetricsResponse:
        """Returns this process's metrics in Prometheus's text format."""
        return stage_pb2.GetMetricsResponse(text=metrics.exposition())
