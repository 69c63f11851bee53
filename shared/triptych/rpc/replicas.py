"""Discovers the replicas of a service by resolving its names on a timer, and probes each once a second."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import grpc

from triptych.core.errors import ReplicaLost
from triptych.core.ports import Resolver, join_address, system_resolver
from triptych.core.request_ids import REQUEST_ID_HEADER, request_id
from triptych.core.settings import Settings
from triptych.rpc.channels import PROBE_SECONDS, Call, cancel_on_exit, open_channel

logger = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0
"""The interval between DNS lookups of a service's name."""
_FAST_POLL_SECONDS = 0.1
"""The interval between probes, and between looks at their results, while no replica can take a call."""
_STARTING = "has not started yet"
_UNREACHABLE = "is not reachable"


class Replica:
    """One process of a service: the channel to it, its health and its load."""

    def __init__(self, service: str, name: str, address: str, settings: Settings) -> None:
        self.service = service
        self.name = name
        """The configured HOST:PORT or unix:PATH. Several replicas may have the same name."""
        self.address = address
        """The IP:PORT that the name resolved to, or the same unix:PATH."""
        host, _ = _split_host_port(name)
        self.channel = open_channel(address, settings, tls_server_name=host)
        self.problem: str | None = _STARTING
        """Why the replica cannot be used, as the end of a sentence about it, or None if it can."""
        self.is_draining = False
        """Whether the replica answers but asks for no new calls."""
        self.is_in_dns = True
        """Whether the latest lookup of the name still returned this address."""
        self.status: Any = None
        """The reply to the latest probe, if the `ReplicaSet`'s probe function stores it."""
        self.num_calls = 0
        """The number of calls that this process has open on the replica."""
        self.num_other_calls = 0
        """The number of calls that other processes had open on the replica at the latest probe."""
        self._num_calls_by_request: Counter[str] = Counter()
        self._accepted_calls: set[grpc.aio.Call] = set()
        # Counts the calls that began while another request had one open.
        self._num_overlaps = 0

    @property
    def load(self) -> int:
        """The number of calls open on the replica, from all processes."""
        return self.num_calls + self.num_other_calls

    def set_problem(self, problem: str | None) -> None:
        """Records why the replica cannot be used, or None. Every change is logged but a normal start."""
        is_normal_start = self.problem == _STARTING and not problem
        if problem != self.problem and not is_normal_start:
            level = logging.WARNING if problem else logging.INFO
            logger.log(level, "the %s at %s %s", self.service, self.address, problem or "is back")
        self.problem = problem

    @contextmanager
    def track_call(self, call: Call) -> Iterator[Call]:
        """Counts `call` in the replica's load during the block, and cancels it when the block ends.

        gRPC errors are raised as `RequestError`s, and `ReplicaLost` marks the replica as unreachable.
        """
        num_overlaps_before = self._num_overlaps
        this_call = Counter([request_id.get()])
        self._num_calls_by_request += this_call
        if len(self._num_calls_by_request) > 1:
            self._num_overlaps += 1
        self.num_calls += 1
        try:
            with cancel_on_exit(call, self.service):
                yield call
        except ReplicaLost as error:
            # The error may come from a nested call to another replica, which has already been marked.
            if not error.is_marked_down:
                error.is_marked_down = True
                was_alone = self._num_overlaps == num_overlaps_before and not self.num_other_calls
                error.is_only_suspect = was_alone and call in self._accepted_calls
                self.set_problem(_UNREACHABLE)
            raise
        finally:
            self.num_calls -= 1
            self._num_calls_by_request -= this_call
            self._accepted_calls.discard(call)

    async def wait_until_accepted(self, call: grpc.aio.Call) -> None:
        """Waits until the replica takes up a tracked call, or the call fails.

        A call that was never taken up cannot be why the replica was lost.
        """
        metadata = await call.initial_metadata()
        if metadata and metadata.get(REQUEST_ID_HEADER):
            self._accepted_calls.add(call)


ReplicaFilter = Callable[[Replica], bool]


def _any_replica(replica: Replica) -> bool:
    return True


class ReplicaSet:
    """The replicas behind a service's names. `watch` must be running to find them and keep them current."""

    def __init__(
        self,
        service: str,
        names: Sequence[str],
        settings: Settings,
        check: Callable[[Replica], Awaitable[str | None]],
        resolve: Resolver = system_resolver,
    ) -> None:
        """Each name is HOST:PORT or unix:PATH.

        `check` probes a replica and returns its `problem` or None. A gRPC error from it means unreachable.
        """
        self.service = service
        self.names = names
        self._settings = settings
        self._check = check
        self._resolve = resolve
        self._replicas: dict[tuple[str, str], Replica] = {}
        """The known replicas, by name and address."""

    @property
    def all(self) -> list[Replica]:
        """Every known replica, usable or not, in the order of the names."""
        return sorted(self._replicas.values(), key=lambda replica: self.names.index(replica.name))

    @property
    def is_ready(self) -> bool:
        """Whether some replica is usable and not draining."""
        return any(not replica.is_draining for replica in self.usable())

    def usable(self, among: ReplicaFilter = _any_replica) -> list[Replica]:
        """Returns the replicas that a new call may go to, of those that `among` accepts.

        Healthy replicas that are draining or have left DNS are returned only if there are no others.
        """
        healthy = [replica for replica in self._replicas.values() if not replica.problem and among(replica)]
        preferred = [replica for replica in healthy if replica.is_in_dns and not replica.is_draining]
        return preferred or healthy

    async def wait(self, seconds: float, among: ReplicaFilter = _any_replica) -> list[Replica]:
        """Returns `usable(among)` as soon as it is not empty, or an empty list after `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            usable = self.usable(among)
            if usable or time.monotonic() >= deadline:
                return usable
            await asyncio.sleep(_FAST_POLL_SECONDS)

    def unavailable_message(self) -> str:
        """Returns an error message that says why no replica is usable."""
        for replica in self.all:
            if replica.problem:
                return f"the {self.service} {replica.problem}"
        return f"the {self.service} at {self.names[0]} is not found"

    async def watch(self) -> None:
        """Resolves the names and probes their replicas, until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for name in dict.fromkeys(self.names):
                tasks.create_task(self._resolve_loop(name, tasks))

    async def _resolve_loop(self, name: str, tasks: asyncio.TaskGroup) -> None:
        """Looks up one name repeatedly, and starts a probe loop in `tasks` for each new address."""
        while True:
            # While the name cannot be resolved, its last addresses are kept.
            with suppress(OSError, UnicodeError):
                addresses = await self._resolve_name(name)
                for address in addresses:
                    if (name, address) not in self._replicas:
                        replica = Replica(self.service, name, address, self._settings)
                        self._replicas[name, address] = replica
                        tasks.create_task(self._probe_loop(replica))
                for replica in self._replicas.values():
                    if replica.name == name:
                        replica.is_in_dns = replica.address in addresses
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _resolve_name(self, name: str) -> list[str]:
        if name.startswith("unix:"):
            return [name]
        host, port = _split_host_port(name)
        return [join_address(ip, int(port)) for ip in await self._resolve(host)]

    async def _probe_loop(self, replica: Replica) -> None:
        """Probes one replica repeatedly, and removes it once it has left DNS and is no longer needed."""
        # A replica that has left DNS may still be draining calls, or be the only one that answers.
        while replica.is_in_dns or replica.num_calls or replica in self.usable():
            try:
                problem = await self._check(replica)
            except grpc.aio.AioRpcError:
                problem = _STARTING if replica.problem == _STARTING else _UNREACHABLE
            replica.set_problem(problem)
            await asyncio.sleep(self._probe_interval(replica))
        del self._replicas[replica.name, replica.address]
        await replica.channel.close()

    def _probe_interval(self, replica: Replica) -> float:
        """Returns the seconds until the next probe, which comes sooner while the name has no good replica."""
        if not (replica.problem or replica.is_draining):
            return PROBE_SECONDS
        alternatives = self.usable(lambda other: other.name == replica.name and not other.is_draining)
        return PROBE_SECONDS if alternatives else _FAST_POLL_SECONDS


def _split_host_port(name: str) -> tuple[str, str]:
    """Splits HOST:PORT, and removes the brackets from an IPv6 host."""
    host, _, port = name.rpartition(":")
    return host.strip("[]"), port
