"""The tokenizers behind the gateway, one for each model."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from triptych.core.errors import NotFound, Unavailable
from triptych.rpc.channels import open_channel
from triptych.v1.inference_pb2 import GetModelRequest, GetModelResponse
from triptych.v1.inference_pb2_grpc import InferenceServiceStub

_PROBE_SECONDS = 3


class Backend:
    def __init__(self, address: str) -> None:
        channel = open_channel(address)
        self.address = address
        self.inference = InferenceServiceStub(channel)
        self.model: GetModelResponse | None = None
        self._health: Any = health_pb2_grpc.HealthStub(channel)

    @property
    def names(self) -> list[str]:
        return [self.model.name, *self.model.aliases] if self.model else []

    async def refresh(self) -> None:
        with suppress(grpc.aio.AioRpcError):
            self.model = await self.inference.GetModel(GetModelRequest(), timeout=_PROBE_SECONDS)

    async def is_ready(self) -> bool:
        try:
            response = await self._health.Check(health_pb2.HealthCheckRequest(), timeout=_PROBE_SECONDS)
        except grpc.aio.AioRpcError:
            return False
        return bool(response.status == health_pb2.HealthCheckResponse.SERVING)


class Backends:
    def __init__(self, addresses: Sequence[str]) -> None:
        self.all = [Backend(address) for address in addresses]

    async def refresh(self) -> None:
        await asyncio.gather(*(backend.refresh() for backend in self.all))

    async def find(self, name: str) -> Backend:
        if not any(name in backend.names for backend in self.all):
            await self.refresh()
        for backend in self.all:
            if name in backend.names:
                return backend
        if not all(backend.model for backend in self.all):
            raise Unavailable(
                f"the model {name[:100]!r} is not known yet; a tokenizer is still starting", "model"
            )
        served = ", ".join(backend.names[0] for backend in self.all)
        raise NotFound(f"the model {name[:100]!r} is not served here; choose from {served}", "model")
