"""A connection to an encoder or a decoder, and whether it can be used."""

import grpc

from triptych.core.errors import Unavailable
from triptych.internal.v1.stage_pb2 import GetStatusRequest
from triptych.internal.v1.stage_pb2_grpc import StageServiceStub
from triptych.rpc.channels import open_channel

_PROBE_SECONDS = 5
_STARTING = "has not started yet"


class Peer:
    def __init__(self, stage: str, address: str | None, revision: str, dtype: str) -> None:
        self.stage, self.address = stage, address
        self.problem: str | None = _STARTING if address else f"is not set; give --{stage}-address"
        self._expected = {"stage": stage, "revision": revision, "dtype": dtype}
        self._channel = open_channel(address) if address else None

    @property
    def channel(self) -> grpc.aio.Channel:
        if self.problem or not self._channel:
            raise Unavailable(f"the {self.stage} {self.problem}")
        return self._channel

    async def probe(self) -> None:
        assert self._channel
        try:
            status = await StageServiceStub(self._channel).GetStatus(
                GetStatusRequest(), timeout=_PROBE_SECONDS
            )
        except grpc.aio.AioRpcError:
            if self.problem != _STARTING:
                self.problem = "is not reachable"
            return
        self.problem = None if status.healthy else "is not making progress"
        for name, expected in self._expected.items():
            if getattr(status, name) != expected:
                self.problem = f"has the {name} {getattr(status, name)}, where {expected} is needed"
                return
