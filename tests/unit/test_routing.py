import asyncio
from collections import Counter
from dataclasses import dataclass

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from support.processes import free_port
from triptych.core.errors import InternalError, ReplicaLost
from triptych.core.prompt import MediaSpan, Prompt
from triptych.core.settings import Settings
from triptych.rpc import replicas
from triptych.tokenizer.stages.peers import Peers
from triptych.tokenizer.stages.routing import PrefixAffinity, by_key


@dataclass
class Replica:
    address: str
    load: int = 0


def fleet(count):
    return [Replica(f"10.0.0.{index}:50051") for index in range(count)]


def test_keys_spread_evenly_and_a_new_replica_takes_only_its_share():
    before, after = (
        [by_key(fleet(count)[::order], b"%d" % key).address for key in range(2000)]
        for count, order in ((4, 1), (5, -1))
    )
    assert all(400 < count < 600 for count in Counter(before).values())
    moved = Counter(new for old, new in zip(before, after, strict=True) if old != new)
    assert list(moved) == ["10.0.0.4:50051"]
    assert 300 < moved.total() < 500


def test_a_conversation_goes_where_its_history_is_unless_that_replica_is_busy():
    affinity, decoders, system = PrefixAffinity(), fleet(3), (1,) * 100
    home = affinity.choose(decoders, Prompt(system + (2,) * 100))
    assert PrefixAffinity().choose(decoders, Prompt(system)) is home
    home.load = 3
    other = affinity.choose(decoders, Prompt(system + (3,) * 100))
    assert other is not home
    home.load = 2
    assert affinity.choose(decoders, Prompt(system + (2,) * 300)) is home
    assert affinity.choose(decoders, Prompt(system + (3,) * 300)) is other


def test_equal_tokens_over_different_pictures_spread():
    prompts = [Prompt((1,) * 100, (MediaSpan(str(key), 5, 64),)) for key in range(30)]
    assert len({PrefixAffinity().choose(fleet(3), each).address for each in prompts}) == 3


async def test_a_name_is_followed_as_its_addresses_change(monkeypatch):
    monkeypatch.setattr(replicas, "RESOLVE_SECONDS", 0.02)
    monkeypatch.setattr(replicas, "PROBE_SECONDS", 0.02)
    server, port, answer = grpc.aio.server(), free_port(), []
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    for host in ("127.0.0.1", "127.0.0.2"):
        server.add_insecure_port(f"{host}:{port}")
    await server.start()

    async def resolve(host):
        if not answer:
            raise OSError(host)
        return answer

    async def check(replica):
        await health_pb2_grpc.HealthStub(replica.channel).Check(health_pb2.HealthCheckRequest())

    found = replicas.ReplicaSet("decoder", [f"decoders.test:{port}"], Settings(), check, resolve)
    watching = asyncio.create_task(found.watch())
    assert await found.wait(0.1) == []
    for listed, usable in (("13", "1"), ("12", "12"), ("", "12"), ("2", "2")):
        answer[:] = [f"127.0.0.{each}" for each in listed]
        async with asyncio.timeout(10):
            await asyncio.sleep(0.1)
            while sorted(each.address[8] for each in found.usable()) != list(usable):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    watching.cancel()
    await server.stop(0)


async def test_a_request_that_kills_replicas_is_given_up_and_its_neighbours_are_not():
    peers, tries, deaths = Peers("decoder", ["unix:none"], "", Settings(), bool), Counter(), [0]
    peers.usable = lambda: asyncio.sleep(0, [])

    async def run(name):
        async def attempt(_):
            tries[name] += 1
            before = deaths[0]
            await asyncio.sleep(0.002 if name == "killer" else 0.01)
            deaths[0] += name == "killer"
            if deaths[0] != before:
                raise ReplicaLost("the decoder has stopped")
            yield name

        return [each async for each in peers.persist(attempt)]

    async def killer():
        with pytest.raises(InternalError, match="--max-failovers"):
            await run("killer")

    assert await asyncio.gather(killer(), run("a"), run("b")) == [None, ["a"], ["b"]]
    assert tries["killer"] == 4
