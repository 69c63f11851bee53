"""The replicas of a service: found by name, found again on a timer, and each checked once a second."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import grpc

from triptych.core.errors import ReplicaLost
from triptych.core.ports import Resolver, join_address, system_resolver
from triptych.core.settings import Settings
from triptych.rpc.channels import PROBE_SECONDS, Call, open_channel, owning

logger = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0
_EAGER_SECONDS = 0.1
_STARTING, _UNREACHABLE = "has not started yet", "is not reachable"


class Replica:
    def __init__(self, service: str, name: str, address: str, settings: Settings) -> None:
        self.service, self.name, self.address = service, name, address
        self.channel = open_channel(address, settings, name.rpartition(":")[0].strip("[]"))
        self.problem: str | None = _STARTING
        self.is_draining = False
        """It answers, but wants no new calls."""
        self.status: Any = None
        """What the last check learnt."""
        self.calls = self.others_calls = 0
        self.is_listed = True

    @property
    def load(self) -> int:
        return self.calls + self.others_calls

    def note(self, problem: str | None) -> None:
        if problem != self.problem and (problem or self.problem != _STARTING):
            level = logging.WARNING if problem else logging.INFO
            logger.log(level, "the %s at %s %s", self.service, self.address, problem or "is back")
        self.problem = problem

    @contextmanager
    def track_call(self, call: Call) -> Iterator[Call]:
        self.calls += 1
        try:
            with owning(call, self.service):
                yield call
        except ReplicaLost as error:
            # The loss may be that of another call within the block.
            if not error.is_noted:
                error.is_noted = True
                self.note(_UNREACHABLE)
            raise
        finally:
            self.calls -= 1


class ReplicaSet:
    def __init__(
        self,
        service: str,
        names: Sequence[str],
        settings: Settings,
        check: Callable[[Replica], Awaitable[str | None]],
        resolve: Resolver = system_resolver,
    ) -> None:
        """A name is HOST:PORT or unix:PATH. `check` says what is wrong with a replica that answers."""
        self.service, self.names = service, names
        self._settings, self._check, self._resolve = settings, check, resolve
        self._found: dict[tuple[str, str], Replica] = {}

    @property
    def all(self) -> list[Replica]:
        return sorted(self._found.values(), key=lambda each: self.names.index(each.name))

    @property
    def is_ready(self) -> bool:
        return any(not each.is_draining for each in self.usable())

    def usable(self, among: Callable[[Replica], bool] = lambda _: True) -> list[Replica]:
        working = [each for each in self._found.values() if not each.problem and among(each)]
        return [each for each in working if each.is_listed and not each.is_draining] or working

    async def wait(self, seconds: float, among: Callable[[Replica], bool] = lambda _: True) -> list[Replica]:
        """The usable ones, which are none only if the time has run out."""
        deadline = time.monotonic() + seconds
        while not (usable := self.usable(among)) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_EAGER_SECONDS)
        return usable

    def describe_lack(self) -> str:
        problems = [each.problem for each in self.all if each.problem] or [f"at {self.names[0]} is not found"]
        return f"the {self.service} {problems[0]}"

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for name in dict.fromkeys(self.names):
                tasks.create_task(self._follow_name(name, tasks))

    async def _follow_name(self, name: str, tasks: asyncio.TaskGroup) -> None:
        while True:
            # While the name cannot be resolved, its last addresses stand.
            with suppress(OSError, UnicodeError):
                addresses = await self._addresses(name)
                for address in addresses:
                    if (name, address) not in self._found:
                        replica = self._found[name, address] = Replica(
                            self.service, name, address, self._settings
                        )
                        tasks.create_task(self._follow_replica(replica))
                for replica in self._found.values():
                    if replica.name == name:
                        replica.is_listed = replica.address in addresses
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _addresses(self, name: str) -> list[str]:
        if name.startswith("unix:"):
            return [name]
        host, _, port = name.rpartition(":")
        return [join_address(each, int(port)) for each in await self._resolve(host.strip("[]"))]

    async def _follow_replica(self, replica: Replica) -> None:
        """One that has left the name may still be draining, so it is kept for as long as it is of use."""
        while replica.is_listed or replica.calls or replica in self.usable():
            try:
                replica.note(await self._check(replica))
            except grpc.aio.AioRpcError:
                replica.note(_STARTING if replica.problem == _STARTING else _UNREACHABLE)
            is_wanted = (replica.problem or replica.is_draining) and not self.usable(
                lambda each: each.name == replica.name and not each.is_draining
            )
            await asyncio.sleep(_EAGER_SECONDS if is_wanted else PROBE_SECONDS)
        del self._found[replica.name, replica.address]
        await replica.channel.close()
