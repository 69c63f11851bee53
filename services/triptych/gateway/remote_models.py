"""The models that the gateway serves, discovered by polling the tokenizers at `--tokenizer-address`."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc
from fastapi.requests import HTTPConnection
from grpc_health.v1 import health_pb2, health_pb2_grpc

from triptych.core.errors import NotFound, ReplicaLost, Unavailable
from triptych.core.settings import TOKENIZER, Settings
from triptych.gateway.exchange import current_exchange
from triptych.rpc.channels import CallOptions, call_options
from triptych.rpc.replicas import Replica, ReplicaSet
from triptych.telemetry.request_log import HTTP_ROUTE_HEADER
from triptych.v1.inference_pb2 import (
    MODALITY_AUDIO,
    MODALITY_TEXT,
    TASK_EMBED,
    TASK_GENERATE,
    TASK_SCORE,
    TASK_TRANSCRIBE,
    GetModelRequest,
    GetModelResponse,
    Task,
)
from triptych.v1.inference_pb2_grpc import InferenceServiceStub

_WRONG_KEY = "refuses the gateway's key; give both the same --api-key"
"""The `Replica.problem` of a tokenizer that does not accept the gateway's API key."""


def authenticated_call_options(settings: Settings) -> CallOptions:
    """Returns the options for a gRPC call from the gateway, which sends the first of its API keys."""
    return call_options(settings.api_key[0] if settings.api_key else None)


class RemoteModel:
    """A model as the gateway sees it: its description, and the tokenizer replicas that serve it."""

    def __init__(self, info: GetModelResponse, replicas: ReplicaSet, settings: Settings) -> None:
        """`replicas` has the tokenizers of all models. Those that report this model's name are used."""
        self.info = info
        self.name = info.name
        self.names = [info.name, *info.aliases]
        """Every name that a request may give as its `model`."""
        self.max_concurrent_requests = settings.max_concurrent_requests
        self.large_request_lock = asyncio.Lock()
        """Held while a request over `LARGE_REQUEST_BYTES` is sent, which takes two more copies of it."""
        self._replicas = replicas
        self._settings = settings

    @property
    def is_ready(self) -> bool:
        """Whether a replica of this model is usable and not draining."""
        return any(not replica.is_draining for replica in self._replicas.usable(self._is_served_by))

    def call_options(self) -> CallOptions:
        """Returns the metadata and timeout for a call to one of the replicas."""
        exchange = current_exchange()
        exchange.record.model = self.name
        options = authenticated_call_options(self._settings)
        options["metadata"] += ((HTTP_ROUTE_HEADER, exchange.route_for_tokenizer()),)
        return options

    async def choose_replica(self, tried: Sequence[Replica] = ()) -> Replica:
        """Returns the replica with the fewest calls, preferring those not in `tried`.

        Waits up to `--failover-timeout` for one to be usable, then raises `Unavailable`.
        """
        usable = await self._replicas.wait(self._settings.failover_timeout, self._is_served_by)
        if not usable:
            raise Unavailable(f"no tokenizer of {self.name} is reachable")
        return min(usable, key=lambda replica: (replica in tried, replica.num_calls))

    def can_fail_over(self, error: Unavailable, tried: Sequence[Replica]) -> bool:
        """Returns whether a call that failed on the replicas in `tried` is worth making again."""
        if len(tried) > self._settings.max_failovers:
            return False
        # A lost replica may come back or be replaced while `choose_replica` waits.
        if isinstance(error, ReplicaLost):
            return True
        return any(replica not in tried for replica in self._replicas.usable(self._is_served_by))

    def _is_served_by(self, replica: Replica) -> bool:
        return bool(replica.status and replica.status.name == self.name)


class RemoteModels:
    """Finds a `RemoteModel` by name. `replicas.watch()` must be running to keep the models up to date."""

    def __init__(self, settings: Settings) -> None:
        self.replicas = ReplicaSet(TOKENIZER, settings.tokenizer_address, settings, self._probe)
        self.is_draining = False
        """Whether the gateway itself is shutting down."""
        self._settings = settings
        self._by_address: dict[str, RemoteModel] = {}
        """The model at each `--tokenizer-address` that has answered so far."""

    @property
    def all(self) -> list[RemoteModel]:
        """The models known so far, each once, in the order of the addresses."""
        by_name = {}
        for address in self.replicas.names:
            if model := self._by_address.get(address):
                by_name[model.name] = model
        return list(by_name.values())

    async def wait_for_tokenizers(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for a tokenizer at each address to answer."""

        async def wait_for(address: str) -> None:
            await self.replicas.wait(timeout, lambda replica: replica.name == address)

        await asyncio.gather(*map(wait_for, self.replicas.names))

    def require_ready(self) -> None:
        """Raises `Unavailable` unless every model can take requests."""
        if self.is_draining:
            raise Unavailable("the gateway is stopping")
        self._require_key_accepted()
        not_ready = [model.name for model in self.all if not model.is_ready]
        not_ready += self._unanswered_addresses()
        if not_ready:
            raise Unavailable(f"not ready: {', '.join(not_ready)}")

    def find(self, name: str | None, task: Task.ValueType = TASK_GENERATE) -> RemoteModel:
        """Returns the model with this name or alias. The default is the first for `task`, or else the first.

        Raises `NotFound`, or `Unavailable` if a tokenizer that has not answered yet might serve the model.
        """
        models = self.all
        for model in models:
            if name in model.names:
                return model
        if not name and self.replicas.names[0] in self._by_address:
            # Speech models take chat requests too, and an older tokenizer names no task.
            tasks = {TASK_GENERATE, TASK_TRANSCRIBE} if task == TASK_GENERATE else {task}
            suitable = [each for each in models if tasks.intersection(each.info.tasks or [TASK_GENERATE])]
            if task == TASK_SCORE:
                # A reranker is better at it than an embedder.
                suitable.sort(key=lambda each: TASK_EMBED in each.info.tasks)
            return (suitable or models)[0]
        self._require_key_accepted()
        quoted = repr((name or "")[:100])
        if self._unanswered_addresses():
            raise Unavailable(f"the model {quoted} is not known yet; a tokenizer is still starting", "model")
        served = ", ".join(model.name for model in models)
        raise NotFound(f"the model {quoted} is not served here; choose from {served}", "model")

    def find_audio_model(self, name: str | None) -> RemoteModel:
        """Returns the model with this name, or the first speech model if no name is given."""
        if not name:
            for model in self.all:
                # A model that also reads text takes audio only in a conversation.
                modalities = model.info.modalities
                if MODALITY_AUDIO in modalities and MODALITY_TEXT not in modalities:
                    return model
        return self.find(name)

    async def _probe(self, replica: Replica) -> str | None:
        """Asks a tokenizer for its model and health, and returns its problem, if it has one."""
        timeout = self._settings.peer_timeout
        options = authenticated_call_options(self._settings)
        options["timeout"] = timeout
        try:
            info = await InferenceServiceStub(replica.channel).GetModel(GetModelRequest(), **options)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                return _WRONG_KEY
            raise
        replica.status = info
        health_stub: Any = health_pb2_grpc.HealthStub(replica.channel)
        health = await health_stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout)
        replica.is_draining = health.status != health_pb2.HealthCheckResponse.SERVING

        # During a rollout the replicas at one address may differ. One that is not serving never replaces
        # a model that is ready.
        current = self._by_address.get(replica.name)
        keeps_current = current and current.is_ready and (replica.is_draining or current.info == info)
        if not keeps_current:
            self._by_address[replica.name] = RemoteModel(info, self.replicas, self._settings)
        return None

    def _unanswered_addresses(self) -> list[str]:
        return [address for address in self.replicas.names if address not in self._by_address]

    def _require_key_accepted(self) -> None:
        if any(replica.problem == _WRONG_KEY for replica in self.replicas.all):
            raise Unavailable(f"a tokenizer {_WRONG_KEY}")


def get_remote_models(request: HTTPConnection) -> RemoteModels:
    """Returns the `RemoteModels` of the app that is handling `request`."""
    models: RemoteModels = request.app.state.remote_models
    return models
