"""The replicas of one stage, with their health checks and failover."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import TypeVar

from triptych.core.errors import InternalError, ReplicaLost, Unavailable
from triptych.core.settings import ENCODER, Settings
from triptych.internal.v1.stage_pb2 import GetStatusRequest
from triptych.internal.v1.stage_pb2_grpc import StageServiceStub
from triptych.rpc.replicas import Replica, ReplicaSet
from triptych.telemetry import metrics
from triptych.telemetry.traces import span

logger = logging.getLogger(__name__)

Response = TypeVar("Response")

_QUARANTINE_AFTER_LOSSES = 2
"""A request that loses this many replicas in a row is suspected of crashing them."""
_TOTAL_LOSS_FACTOR = 3
"""A request that makes progress between losses may lose this many times --max-failovers replicas."""
_MAX_LOSSES_AS_ONLY_SUSPECT = 2
"""A request is ended when this many replicas in a row were lost while it was their only one."""
_BLOCK_SECONDS = 60
"""How long such a request is then refused, since clients retry a 500 by themselves."""


class ReplicaPool:
    """A tokenizer's encoders, or its decoders.

    A replica is usable only if it serves `revision`. `has_requests` returns whether the tokenizer has
    requests in flight.
    """

    def __init__(
        self,
        stage: str,
        addresses: Sequence[str],
        revision: str,
        settings: Settings,
        has_requests: Callable[[], bool],
    ) -> None:
        self.stage = stage
        self.is_configured = bool(addresses)
        self.is_warm = False
        """Whether the tokenizer's warm-up request has succeeded."""
        self.replicas = ReplicaSet(stage, addresses, settings, self._probe)
        self._expected_status = {"stage": stage, "revision": revision, "dtype": settings.requested_dtype}
        self._settings = settings
        self._has_requests = has_requests
        self._has_seen_replica = False
        self._num_failovers = 0
        self._quarantine_lock = asyncio.Lock()
        # When each blocked key is accepted again. An entry costs two restarts, so there are few.
        self._blocked_until: dict[str, float] = {}

    def register_metrics(self) -> None:
        """Exports the numbers of usable replicas and of failovers to Prometheus."""
        metrics.gauge(
            "triptych_usable_replicas",
            "Replicas that this tokenizer can use.",
            lambda: len(self.replicas.usable()),
            peer=self.stage,
        )
        metrics.counter(
            "triptych_failovers",
            "Calls made again because a replica was lost.",
            lambda: self._num_failovers,
            peer=self.stage,
        )

    async def wait_for_replicas(self) -> list[Replica]:
        """Returns the usable replicas. It waits for a lost stage to come back, but not for one to start."""
        if not self.is_configured:
            raise Unavailable(f"the {self.stage} is not set; give --{self.stage}-address")
        timeout = self._settings.failover_timeout if self._has_seen_replica else 0
        usable = await self.replicas.wait(timeout)
        if not usable:
            raise Unavailable(self.replicas.unavailable_message())
        return usable

    async def with_failover(
        self, attempt: Callable[[list[Replica]], AsyncGenerator[Response]], get_key: Callable[[], str]
    ) -> AsyncGenerator[Response]:
        """Streams `attempt(usable replicas)`, and calls it again whenever it loses its replica.

        Each attempt must itself resume from where the last one stopped. `get_key` returns a string that is
        equal for equal work, by which a retry of work that brings replicas down is refused.
        """
        self._refuse_if_blocked(get_key)
        max_failovers = self._settings.max_failovers
        num_losses = 0
        num_consecutive_losses = 0
        num_losses_as_only_suspect = 0
        while True:
            async with AsyncExitStack() as quarantine:
                if num_consecutive_losses >= _QUARANTINE_AFTER_LOSSES:
                    # Suspects run one at a time until each has made progress, so that a request that crashes
                    # replicas does not use up the failovers of the others.
                    await quarantine.enter_async_context(self._quarantine_lock)
                try:
                    replicas = await self.wait_for_replicas()
                    async with aclosing(attempt(replicas)) as responses:
                        async for response in responses:
                            if num_consecutive_losses:
                                num_consecutive_losses = 0
                                num_losses_as_only_suspect = 0
                                await quarantine.aclose()
                            yield response
                    return
                except ReplicaLost as error:
                    num_losses += 1
                    num_consecutive_losses += 1
                    num_losses_as_only_suspect += error.is_only_suspect
                    reason = error.message
            if num_losses_as_only_suspect >= _MAX_LOSSES_AS_ONLY_SUSPECT:
                logger.warning("giving up a request that seems to bring the %s down", self.stage)
                self._blocked_until[get_key()] = time.monotonic() + _BLOCK_SECONDS
                raise self._crash_error()
            if num_consecutive_losses > max_failovers or num_losses > _TOTAL_LOSS_FACTOR * max_failovers:
                logger.warning("giving up a request that has lost %d replicas", num_losses)
                raise InternalError(
                    f"{reason}; this request has lost {num_losses} replicas (--max-failovers). "
                    f"If it is the cause, {self._likely_cause()}"
                )
            self._num_failovers += 1
            with span("failover") as failover_span:
                failover_span.set_attributes({"triptych.peer": self.stage, "triptych.losses": num_losses})
                logger.info("resuming a request: %s", reason)
                await self.wait_for_replicas()

    def _refuse_if_blocked(self, get_key: Callable[[], str]) -> None:
        now = time.monotonic()
        self._blocked_until = {key: until for key, until in self._blocked_until.items() if until > now}
        if self._blocked_until and get_key() in self._blocked_until:
            raise self._crash_error()

    def _crash_error(self) -> InternalError:
        return InternalError(
            f"this request seems to bring the {self.stage} down: {_MAX_LOSSES_AS_ONLY_SUSPECT} replicas "
            f"were lost while it was their only one. Most likely {self._likely_cause()}"
        )

    def _likely_cause(self) -> str:
        remedy = "smaller media" if self.stage == ENCODER else "a shorter prompt"
        return f"it needs more memory than the {self.stage} has; try {remedy}, and see that service's log"

    async def _probe(self, replica: Replica) -> str | None:
        """Asks a replica for its status and records its load. Returns why it is unusable, or None."""
        alternatives = self.replicas.usable(lambda other: other is not replica and not other.is_draining)
        request = GetStatusRequest(
            needed=not replica.problem and not alternatives and self._has_requests(),
            in_use=self.is_warm and not replica.problem,
        )
        stub = StageServiceStub(replica.channel)
        status = await stub.GetStatus(request, timeout=self._settings.peer_timeout)
        replica.status = status
        replica.is_draining = status.draining
        replica.num_other_calls = max(status.calls - replica.num_calls, 0)
        for name, expected in self._expected_status.items():
            actual = getattr(status, name)
            if actual != expected:
                return f"has the {name} {actual}, where {expected} is needed"
        self._has_seen_replica = True
        return None if status.healthy else "is not making progress"
