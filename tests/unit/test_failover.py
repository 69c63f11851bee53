"""The tokenizer's failover, over gRPC to stages that are lost when a test says so."""

import asyncio
import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest

from triptych.core.errors import InternalError, ReplicaLost, Unavailable
from triptych.core.prompt import Prompt
from triptych.core.raw_tensor import RawTensor
from triptych.core.request_ids import request_id
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.internal.v1 import decoder_pb2, decoder_pb2_grpc, encoder_pb2_grpc
from triptych.internal.v1.encoder_pb2 import EncodeResponse
from triptych.models.processing import MediaItem
from triptych.rpc.prompts import API_VERSION
from triptych.rpc.replicas import Replica
from triptych.rpc.server import Server
from triptych.rpc.stage import StageServicer
from triptych.rpc.tensors import CHUNK_BYTES, TensorAssembler, to_chunks
from triptych.tokenizer.request import ProcessedRequest
from triptych.tokenizer.stages import replica_pool
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.stages.replica_pool import ReplicaPool

FLOAT32 = RawTensor((CHUNK_BYTES, 1), "float32", memoryview(b"\x01" * 4 * CHUNK_BYTES))
BFLOAT16 = RawTensor((CHUNK_BYTES, 1), "bfloat16", memoryview(b"\x02" * 2 * CHUNK_BYTES))


class ScriptedEncoder(encoder_pb2_grpc.EncoderServiceServicer):
    """Stands for every replica. The key "poison" loses it, and "slow" keeps it busy for good."""

    def __init__(self):
        self.num_calls = Counter()

    async def Encode(self, request_iterator, context):
        key = (await anext(aiter(request_iterator))).key
        self.num_calls[key] += 1
        is_first_call = self.num_calls[key] == 1
        if key == "slow":
            await asyncio.Future()
        if key == "poison":
            raise ReplicaLost("the encoder has stopped")
        for chunk in to_chunks(FLOAT32 if is_first_call else BFLOAT16):
            yield EncodeResponse(embeddings=chunk)
            if key == "lost midway" and is_first_call:
                raise ReplicaLost("the encoder has stopped")


class ScriptedDecoder(decoder_pb2_grpc.DecoderServiceServicer):
    """Scores two prompt tokens and is lost, until none is left. To the salt "old" it reports no version."""

    async def Generate(self, request_iterator, context):
        start = (await anext(aiter(request_iterator))).start
        version = 0 if start.cache_salt == "old" else API_VERSION
        remaining = start.token_ids[1 + start.num_resumed_prompt_logprobs :]
        if remaining:
            scores = [{"chosen": -token_id} for token_id in remaining[:2]]
            yield decoder_pb2.GenerateResponse(prompt_logprobs=scores, api_version=version)
            raise ReplicaLost("the decoder has stopped")
        yield decoder_pb2.GenerateResponse(
            token_ids=[9], finish_reason="FINISH_REASON_LENGTH", api_version=version
        )


@pytest.fixture
def encoder():
    return ScriptedEncoder()


@pytest.fixture
async def pipeline(encoder, tmp_path_factory):
    settings = Settings("model", uds=str(tmp_path_factory.mktemp("uds") / "socket"))
    server = Server(settings)
    encoder_pb2_grpc.add_EncoderServiceServicer_to_server(encoder, server.grpc)
    decoder_pb2_grpc.add_DecoderServiceServicer_to_server(ScriptedDecoder(), server.grpc)
    StageServicer(server, "encoder", "", settings, dict).add_to_server()
    await server.grpc.start()
    pool = ReplicaPool("encoder", [server.address], "", settings, has_requests=bool)
    watching = asyncio.create_task(pool.replicas.watch())
    assert await pool.replicas.wait(30)
    yield Pipeline(encoders=pool, decoders=pool)
    watching.cancel()
    await server.grpc.stop(0)


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr("triptych.rpc.replicas.PROBE_SECONDS", 0.02)


async def encode(pipeline, key):
    request_id.set(key.replace(" ", "-"))
    item = MediaItem("image", key, num_tokens=1, num_input_bytes=4, preprocess=dict)
    assembler = TensorAssembler(8 * CHUNK_BYTES)
    tensors = [assembler.add(response.embeddings) async for response in pipeline.encode(item)]
    return tensors[-1]


async def test_a_failover_never_joins_the_bytes_of_encoders_whose_dtypes_differ(pipeline):
    assert await encode(pipeline, "lost midway") == BFLOAT16


async def test_a_request_alone_on_two_lost_replicas_is_ended_and_its_retry_refused(
    pipeline, encoder, monkeypatch
):
    for _ in range(2):
        with pytest.raises(InternalError, match=r"seems to bring the encoder down.*more memory"):
            await encode(pipeline, "poison")
    assert encoder.num_calls["poison"] == 2
    assert await encode(pipeline, "innocent") == FLOAT32

    a_minute_later = replica_pool.time.monotonic() + 61
    monkeypatch.setattr(replica_pool, "time", SimpleNamespace(monotonic=lambda: a_minute_later))
    with pytest.raises(InternalError):
        await encode(pipeline, "poison")
    assert encoder.num_calls["poison"] == 4


async def test_a_request_that_shared_the_lost_replicas_keeps_all_its_failovers(pipeline, encoder):
    neighbor = asyncio.create_task(encode(pipeline, "slow"))
    await asyncio.sleep(0)
    with pytest.raises(InternalError, match=r"--max-failovers.*If it is the cause"):
        await encode(pipeline, "poison")
    assert encoder.num_calls["poison"] == 4
    neighbor.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await neighbor


async def test_a_request_is_not_blamed_for_replicas_that_were_down_before_it_came(tmp_path):
    pool = ReplicaPool("encoder", ["unix:none"], "", Settings(), has_requests=bool)
    dead_replica = Replica("encoder", "unix:none", f"unix:{tmp_path}/none", Settings())
    pool.wait_for_replicas = lambda: asyncio.sleep(0, result=[dead_replica])
    with pytest.raises(InternalError, match="has lost 4 replicas"):
        await encode(Pipeline(encoders=pool, decoders=None), "innocent")


async def test_a_request_that_crashes_replicas_is_given_up_and_its_neighbors_are_not():
    pool = ReplicaPool("decoder", ["unix:none"], "", Settings(), has_requests=bool)
    pool.wait_for_replicas = lambda: asyncio.sleep(0, result=[])
    num_attempts = Counter()
    num_crashes = 0

    async def run(name):
        async def attempt(_):
            nonlocal num_crashes
            num_attempts[name] += 1
            num_crashes_before = num_crashes
            if name == "poison":
                await asyncio.sleep(0.002)
                num_crashes += 1
            else:
                await asyncio.sleep(0.01)
            if num_crashes != num_crashes_before:
                raise ReplicaLost("the decoder has stopped")
            yield name

        return [response async for response in pool.with_failover(attempt, lambda: name)]

    async def run_poison():
        with pytest.raises(InternalError, match="--max-failovers"):
            await run("poison")

    assert await asyncio.gather(run_poison(), run("a"), run("b")) == [None, ["a"], ["b"]]
    assert num_attempts["poison"] == 4


async def test_a_failover_amid_the_prompts_logprobs_repeats_none(pipeline):
    request = ProcessedRequest(Prompt((1, 2, 3, 4)), SamplingParams(1, prompt_logprobs=0))
    responses = [response async for response in pipeline.generate(request)]
    assert [each.chosen for response in responses for each in response.prompt_logprobs] == [-2, -3, -4]


async def test_an_older_decoder_serves_only_the_requests_whose_parameters_it_knows(pipeline):
    async def generate(**params):
        request = ProcessedRequest(Prompt((1,), cache_salt="old"), SamplingParams(1, **params))
        return [token_id async for response in pipeline.generate(request) for token_id in response.token_ids]

    assert await generate(priority=1) == [9]
    with pytest.raises(Unavailable, match="decoder is too old"):
        await generate(bad_words=((9,),))
