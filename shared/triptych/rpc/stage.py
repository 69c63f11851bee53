"""The status service of encoders and decoders."""

from collections.abc import Callable

from triptych.core.watchdog import Watchdog
from triptych.internal.v1 import stage_pb2, stage_pb2_grpc
from triptych.rpc.server import Server


class StageServicer(stage_pb2_grpc.StageServiceServicer):
    def __init__(
        self,
        stage: str,
        revision: str,
        dtype: str,
        watchdog: Watchdog,
        counters: Callable[[], dict[str, int]],
    ) -> None:
        self._stage, self._revision, self._dtype = stage, revision, dtype
        self._watchdog, self._counters = watchdog, counters

    def add_to(self, server: Server) -> None:
        stage_pb2_grpc.add_StageServiceServicer_to_server(self, server.grpc)

    async def GetStatus(
        self, request: stage_pb2.GetStatusRequest, context: object
    ) -> stage_pb2.GetStatusResponse:
        return stage_pb2.GetStatusResponse(
            stage=self._stage,
            revision=self._revision,
            dtype=self._dtype,
            healthy=self._watchdog.healthy,
            counters=self._counters(),
        )
