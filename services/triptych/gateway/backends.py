"""The tokenizers behind the gateway, one for each model."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from triptych.core.errors import NotFound, Unavailable
from triptych.core.settings import Settings
from triptych.rpc.channels import CallOptions, call_options, open_channel
from triptych.v1.inference_pb2 import MODALITY_AUDIO, GetModelRequest, GetModelResponse
from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.tokenizer_pb2_grpc import TokenizerServiceStub

_PROBE_SECONDS = 3


class Backend:
    def __init__(self, address: str, settings: Settings) -> None:
        channel = open_channel(address, settings.tokenizer_ca_file)
        self.address = address
        self.inference = InferenceServiceStub(channel)
        self.tokenizer = TokenizerServiceStub(channel)
        self.max_calls = settings.max_concurrent_requests
        self.refuses_key = False
        self._key = next(iter(settings.api_key), None)
        self.model: GetModelResponse | None = None
        self._health: Any = health_pb2_grpc.HealthStub(channel)

    @property
    def names(self) -> list[str]:
        return [self.model.name, *self.model.aliases] if self.model else []

    def call_options(self) -> CallOptions:
        return call_options(self._key)

    async def refresh(self) -> None:
        metadata = self.call_options()["metadata"]
        try:
            self.model = await self.inference.GetModel(
                GetModelRequest(), timeout=_PROBE_SECONDS, metadata=metadata
            )
            self.refuses_key = False
        except grpc.aio.AioRpcError as error:
            self.refuses_key = error.code() == grpc.StatusCode.UNAUTHENTICATED

    async def is_ready(self) -> bool:
        if not self.model:
            await self.refresh()
        try:
            response = await self._health.Check(health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS)
        except grpc.aio.AioRpcError:
            return False
        return bool(self.model and response.status == health_pb2.HealthCheckResponse.SERVING)


class Backends:
    def __init__(self, settings: Settings) -> None:
        self.all = [Backend(address, settings) for address in settings.tokenizer_address]

    async def require_ready(self) -> None:
        ready = await asyncio.gather(*(backend.is_ready() for backend in self.all))
        self._require_key()
        waiting = [
            (each.names or [each.address])[0] for each, ok in zip(self.all, ready, strict=True) if not ok
        ]
        if waiting:
            raise Unavailable(f"not ready: {', '.join(waiting)}")

    async def refresh(self) -> None:
        await asyncio.gather(*(backend.refresh() for backend in self.all))

    async def find(self, name: str | None) -> Backend:
        """With no name, the first."""
        if not (backend := self._known_as(name)):
            await self.refresh()
        if backend := backend or self._known_as(name):
            return backend
        self._require_key()
        name = name or ""
        if not all(backend.model for backend in self.all):
            raise Unavailable(
                f"the model {name[:100]!r} is not known yet; a tokenizer is still starting", "model"
            )
        served = ", ".join(backend.names[0] for backend in self.all)
        raise NotFound(f"the model {name[:100]!r} is not served here; choose from {served}", "model")

    async def find_hearing(self, name: str | None) -> Backend:
        """With no name, the first that takes audio."""
        if not name and not all(backend.model for backend in self.all):
            await self.refresh()
        hearing = [each for each in self.all if each.model and MODALITY_AUDIO in each.model.modalities]
        return hearing[0] if hearing and not name else await self.find(name)

    def _known_as(self, name: str | None) -> Backend | None:
        if not name:
            return self.all[0] if self.all[0].model else None
        return next((backend for backend in self.all if name in backend.names), None)

    def _require_key(self) -> None:
        if any(backend.refuses_key for backend in self.all):
            raise Unavailable("a tokenizer refuses the gateway's key; give both the same --api-key")
