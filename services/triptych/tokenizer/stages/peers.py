"""A tokenizer's encoders or decoders, and what a call does when it loses one."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import TypeVar

from triptych.core.errors import InternalError, ReplicaLost, Unavailable
from triptych.core.settings import Settings
from triptych.internal.v1.stage_pb2 import GetStatusRequest
from triptych.internal.v1.stage_pb2_grpc import StageServiceStub
from triptych.rpc.replicas import Replica, ReplicaSet
from triptych.telemetry import metrics
from triptych.telemetry.traces import span

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
_SUSPICIOUS_LOSSES = 2


class Peers:
    def __init__(
        self, stage: str, names: Sequence[str], revision: str, settings: Settings, is_busy: Callable[[], bool]
    ) -> None:
        self.stage, self.are_set, self.are_warm = stage, bool(names), False
        self.replicas = ReplicaSet(stage, names, settings, self._check)
        self._expected = {"stage": stage, "revision": revision, "dtype": settings.requested_dtype}
        self._settings, self._is_busy = settings, is_busy
        self._have_served, self._failovers = False, 0
        self._suspects = asyncio.Lock()

    def publish_metrics(self) -> None:
        help = "Replicas that this tokenizer can use."
        metrics.gauge("triptych_usable_replicas", help, lambda: len(self.replicas.usable()), peer=self.stage)
        help = "Calls made again because a replica was lost."
        metrics.counter("triptych_failovers", help, lambda: self._failovers, peer=self.stage)

    async def usable(self) -> list[Replica]:
        """Waits for one to come back, but not for the first to start."""
        if not self.are_set:
            raise Unavailable(f"the {self.stage} is not set; give --{self.stage}-address")
        if usable := await self.replicas.wait(self._settings.failover_timeout if self._have_served else 0):
            return usable
        raise Unavailable(self.replicas.describe_lack())

    async def persist(self, attempt: Callable[[list[Replica]], AsyncGenerator[Item]]) -> AsyncGenerator[Item]:
        """Starts `attempt` again whenever it loses a replica. It must itself go on from where it was."""
        losses = in_a_row = 0
        while True:
            async with AsyncExitStack() as turn:
                if in_a_row >= _SUSPICIOUS_LOSSES:
                    # One at a time until each has shown progress, so that a killer takes no other with it.
                    await turn.enter_async_context(self._suspects)
                try:
                    async with aclosing(attempt(await self.usable())) as items:
                        async for item in items:
                            if in_a_row:
                                in_a_row = 0
                                await turn.aclose()
                            yield item
                    return
                except ReplicaLost as error:
                    losses, in_a_row, reason = losses + 1, in_a_row + 1, error.message
            if in_a_row > self._settings.max_failovers or losses > 3 * self._settings.max_failovers:
                logger.warning("giving up a request that has lost %d replicas", losses)
                raise InternalError(f"{reason}; this request has lost {losses} replicas (--max-failovers)")
            self._failovers += 1
            with span("failover") as waiting:
                waiting.set_attributes({"triptych.peer": self.stage, "triptych.losses": losses})
                logger.info("resuming a request: %s", reason)
                await self.usable()

    async def _check(self, replica: Replica) -> str | None:
        others = self.replicas.usable(lambda each: each is not replica and not each.is_draining)
        request = GetStatusRequest(
            needed=not (replica.problem or others) and self._is_busy(),
            in_use=self.are_warm and not replica.problem,
        )
        status = await StageServiceStub(replica.channel).GetStatus(
            request, timeout=self._settings.peer_timeout
        )
        replica.is_draining, replica.others_calls = status.draining, max(status.calls - replica.calls, 0)
        for name, expected in self._expected.items():
            if getattr(status, name) != expected:
                return f"has the {name} {getattr(status, name)}, where {expected} is needed"
        self._have_served = True
        return None if status.healthy else "is not making progress"
