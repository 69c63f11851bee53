"""Requests are routed to the replicas whose caches can help."""

import asyncio
import socket
from collections import Counter
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from support.processes import free_port
from triptych.core.prompt import MediaSpan, Prompt
from triptych.core.settings import Settings
from triptych.rpc import replicas
from triptych.tokenizer.stages.routing import PrefixAwareRouter, choose_by_key


@dataclass
class FakeReplica:
    address: str
    load: int = 0


def make_replicas(count):
    return [FakeReplica(f"10.0.0.{index}:50051") for index in range(count)]


def test_keys_spread_evenly_and_a_new_replica_moves_only_the_keys_that_it_takes():
    keys = [b"%d" % number for number in range(2000)]
    before = [choose_by_key(make_replicas(4), key).address for key in keys]
    after = [choose_by_key(make_replicas(5)[::-1], key).address for key in keys]
    assert all(400 < count < 600 for count in Counter(before).values())
    moved = Counter(new for old, new in zip(before, after, strict=True) if old != new)
    assert list(moved) == ["10.0.0.4:50051"]
    assert 300 < moved.total() < 500


def test_a_conversation_goes_where_its_history_is_unless_that_replica_is_busy():
    router = PrefixAwareRouter()
    decoders = make_replicas(3)
    system = (1,) * 100
    first = router.choose(decoders, Prompt(system + (2,) * 100))
    assert PrefixAwareRouter().choose(decoders, Prompt(system)) is first
    first.load = 3
    other = router.choose(decoders, Prompt(system + (3,) * 100))
    assert other is not first
    first.load = 2
    assert router.choose(decoders, Prompt(system + (2,) * 300)) is first
    assert router.choose(decoders, Prompt(system + (3,) * 300)) is other


def test_equal_tokens_over_different_images_spread():
    prompts = [Prompt((1,) * 100, (MediaSpan(str(key), 5, 64),)) for key in range(30)]
    assert len({PrefixAwareRouter().choose(make_replicas(3), prompt).address for prompt in prompts}) == 3


async def test_a_name_is_followed_as_its_addresses_change(monkeypatch):
    monkeypatch.setattr(replicas, "RESOLVE_SECONDS", 0.02)
    monkeypatch.setattr(replicas, "PROBE_SECONDS", 0.02)
    server = grpc.aio.server()
    port = free_port()
    dns_answer = []
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    for host in ("127.0.0.1", "127.0.0.2"):
        server.add_insecure_port(f"{host}:{port}")
    await server.start()
    # A third address is bound but not listening, so it refuses connections.
    dead = socket.socket()
    dead.bind(("127.0.0.3", port))

    async def resolve(host):
        if not dns_answer:
            raise OSError(host)
        return dns_answer

    async def check(replica):
        await health_pb2_grpc.HealthStub(replica.channel).Check(health_pb2.HealthCheckRequest())

    replica_set = replicas.ReplicaSet("decoder", [f"decoders.test:{port}"], Settings(), check, resolve)
    watching = asyncio.create_task(replica_set.watch())
    assert await replica_set.wait(0.1) == []
    for listed, usable in (([1, 3], [1]), ([1, 2], [1, 2]), ([], [1, 2]), ([2], [2])):
        dns_answer[:] = [f"127.0.0.{number}" for number in listed]
        expected = [f"127.0.0.{number}:{port}" for number in usable]
        async with asyncio.timeout(10):
            await asyncio.sleep(0.1)
            while sorted(replica.address for replica in replica_set.usable()) != expected:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    watching.cancel()
    await server.stop(0)
    dead.close()
