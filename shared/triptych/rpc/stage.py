"""What every stage tells of itself."""

from collections.abc import Callable

from triptych.core.settings import Settings
from triptych.internal.v1 import stage_pb2, stage_pb2_grpc
from triptych.rpc.server import Server
from triptych.telemetry import metrics


class StageServicer(stage_pb2_grpc.StageServiceServicer):
    def __init__(
        self,
        server: Server,
        stage: str,
        revision: str,
        settings: Settings,
        counters: Callable[[], dict[str, int]],
    ) -> None:
        self._server, self._counters = server, counters
        self._identity = stage_pb2.GetStatusResponse(
            stage=stage, revision=revision, dtype=settings.requested_dtype
        )

    def add_to_server(self) -> None:
        stage_pb2_grpc.add_StageServiceServicer_to_server(self, self._server.grpc)

    async def GetStatus(
        self, request: stage_pb2.GetStatusRequest, context: object
    ) -> stage_pb2.GetStatusResponse:
        server = self._server
        if request.needed:
            server.linger()
        if request.in_use:
            await server.take_up()
        status = stage_pb2.GetStatusResponse(
            healthy=server.watchdog.healthy,
            draining=server.is_draining,
            calls=server.admission.requests,
            counters=self._counters(),
        )
        status.MergeFrom(self._identity)
        return status

    async def GetMetrics(
        self, request: stage_pb2.GetMetricsRequest, context: object
    ) -> stage_pb2.GetMetricsResponse:
        return stage_pb2.GetMetricsResponse(text=metrics.exposition())
