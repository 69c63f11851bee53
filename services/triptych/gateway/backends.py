"""The tokenizers behind the gateway, grouped by the model that they serve."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from triptych.core.errors import NotFound, ReplicaLost, Unavailable
from triptych.core.settings import TOKENIZER, Settings
from triptych.rpc.channels import CallOptions, call_options
from triptych.rpc.replicas import Replica, ReplicaSet
from triptych.v1.inference_pb2 import MODALITY_AUDIO, GetModelRequest, GetModelResponse
from triptych.v1.inference_pb2_grpc import InferenceServiceStub

Dial = Callable[[grpc.aio.Channel, CallOptions], Any]
"""Starts a call."""
_WRONG_KEY = "refuses the gateway's key; give both the same --api-key"


class Backend:
    """One model."""

    def __init__(self, model: GetModelResponse, replicas: ReplicaSet, settings: Settings) -> None:
        self.model, self.names = model, [model.name, *model.aliases]
        self.max_calls = settings.max_concurrent_requests
        self._replicas, self._settings = replicas, settings

    @property
    def is_ready(self) -> bool:
        return any(not each.is_draining for each in self._replicas.usable(self._serves))

    def call_options(self) -> CallOptions:
        return call_options(next(iter(self._settings.api_key), None))

    async def choose(self, tried: list[Replica] | None = None) -> Replica:
        if usable := await self._replicas.wait(self._settings.failover_timeout, self._serves):
            return min(usable, key=lambda each: (each in (tried or ()), each.calls))
        raise Unavailable(f"no tokenizer of {self.model.name} is reachable")

    def stream(
        self, dial: Dial, upload: Callable[[Any], Awaitable[None]] | None = None
    ) -> AsyncGenerator[Any]:
        """A call's responses. Until the first has come, another tokenizer may take it over."""
        handler = asyncio.current_task()
        assert handler
        return self._stream(dial, upload, handler)

    async def ask(self, dial: Dial) -> Any:
        async with aclosing(self.stream(dial)) as responses:
            return await anext(responses)

    async def _stream(
        self, dial: Dial, upload: Callable[[Any], Awaitable[None]] | None, handler: asyncio.Task[Any]
    ) -> AsyncGenerator[Any]:
        tried, has_begun = list[Replica](), False
        while True:
            tried.append(replica := await self.choose(tried))
            try:
                with replica.track_call(dial(replica.channel, self.call_options())) as call:
                    # A response that is cancelled before it has begun would never close this generator.
                    handler.add_done_callback(lambda _, call=call: call.cancel())  # type: ignore[misc]
                    if upload:
                        await upload(call)
                    if isinstance(call, grpc.aio.UnaryUnaryCall):
                        yield await call
                        return
                    async for response in call:
                        has_begun = True
                        yield response
                    return
            except Unavailable as error:
                may_help = isinstance(error, ReplicaLost) or set(self._replicas.usable(self._serves)) - set(
                    tried
                )
                if has_begun or not may_help or len(tried) > self._settings.max_failovers:
                    raise

    def _serves(self, replica: Replica) -> bool:
        return bool(replica.status and replica.status.name == self.model.name)


class Backends:
    def __init__(self, settings: Settings) -> None:
        self.replicas = ReplicaSet(TOKENIZER, settings.tokenizer_address, settings, self._check)
        self._settings, self.is_draining = settings, False
        self._by_address: dict[str, Backend] = {}

    @property
    def all(self) -> list[Backend]:
        known = (self._by_address[name] for name in self.replicas.names if name in self._by_address)
        return list({backend.model.name: backend for backend in known}.values())

    async def meet(self, seconds: float) -> None:
        """Waits until a tokenizer at each address has answered."""

        async def meet_at(name: str) -> None:
            await self.replicas.wait(seconds, lambda each: each.name == name)

        await asyncio.gather(*map(meet_at, self.replicas.names))

    def require_ready(self) -> None:
        if self.is_draining:
            raise Unavailable("the gateway is stopping")
        self._require_key()
        unknown = [name for name in self.replicas.names if name not in self._by_address]
        if waiting := [backend.model.name for backend in self.all if not backend.is_ready] + unknown:
            raise Unavailable(f"not ready: {', '.join(waiting)}")

    def find(self, name: str | None) -> Backend:
        """With no name, the first."""
        known = self.all
        if backend := next((each for each in known if name in each.names), None):
            return backend
        if not name and self.replicas.names[0] in self._by_address:
            return known[0]
        self._require_key()
        quoted = repr((name or "")[:100])
        if not self._by_address.keys() >= set(self.replicas.names):
            raise Unavailable(f"the model {quoted} is not known yet; a tokenizer is still starting", "model")
        served = ", ".join(backend.model.name for backend in known)
        raise NotFound(f"the model {quoted} is not served here; choose from {served}", "model")

    def find_hearing(self, name: str | None) -> Backend:
        """With no name, the first that takes audio."""
        hearing = [each for each in self.all if MODALITY_AUDIO in each.model.modalities]
        return hearing[0] if hearing and not name else self.find(name)

    async def _check(self, replica: Replica) -> str | None:
        options = call_options(next(iter(self._settings.api_key), None))
        options["timeout"] = self._settings.peer_timeout
        try:
            replica.status = await InferenceServiceStub(replica.channel).GetModel(
                GetModelRequest(), **options
            )
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                return _WRONG_KEY
            raise
        checks: Any = health_pb2_grpc.HealthStub(replica.channel)
        health = await checks.Check(health_pb2.HealthCheckRequest(), timeout=self._settings.peer_timeout)
        replica.is_draining = health.status != health_pb2.HealthCheckResponse.SERVING
        known = self._by_address.get(replica.name)
        if not (known and known.is_ready and (replica.is_draining or known.model == replica.status)):
            self._by_address[replica.name] = Backend(replica.status, self.replicas, self._settings)
        return None

    def _require_key(self) -> None:
        if any(replica.problem == _WRONG_KEY for replica in self.replicas.all):
            raise Unavailable(f"a tokenizer {_WRONG_KEY}")
