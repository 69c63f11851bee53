"""The encoder's gRPC service, for a family with several modalities, towers and named tensors."""

from types import SimpleNamespace

import grpc
import pytest
import torch

from support import fake_towers
from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.core.prompt import WARM_UP_KEY_PREFIX
from triptych.core.settings import Settings
from triptych.core.shared_cores import SharedCores
from triptych.encoder import loading, servicer
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.input_budget import InputBudget
from triptych.encoder.streams import StreamPool
from triptych.internal.v1 import encoder_pb2_grpc
from triptych.internal.v1.encoder_pb2 import EncodeRequest, EncodeStreamRequest
from triptych.internal.v1.tensor_pb2 import TensorChunk
from triptych.kernels.raw import from_torch
from triptych.kernels.reference import ReferenceKernels
from triptych.models.family import Family, ModalitySpec, StreamingTowerSpec, TowerSpec
from triptych.models.towers.warm_up import is_warming_up
from triptych.rpc.channels import send
from triptych.rpc.server import Server
from triptych.rpc.tensors import TensorAssembler, to_chunk

DOUBLING = TowerSpec(implementation="support.fake_towers:DoublingTower", weight_prefixes=(), hidden_size=1)
MASKING = TowerSpec(implementation="support.fake_towers:MaskingTower", weight_prefixes=(), hidden_size=2)
COUNTING = StreamingTowerSpec(
    implementation="support.fake_towers:CountingTower",
    weight_prefixes=(),
    hidden_size=1,
    kv_cache_spec=KVCacheSpec(1, 1, 1),
    max_cached_tokens=1,
)
PIXELS = [[1, 2], [3, 4], [5, 6]]
MASK = [[1], [0], [2]]


def load_towers(monkeypatch, **towers):
    monkeypatch.setattr(loading, "load_kernels", lambda *_: ReferenceKernels())
    family = Family(
        checkpoint=SimpleNamespace(tensors={}),
        language_model=None,
        modalities={modality: ModalitySpec("", tower) for modality, tower in towers.items()},
    )
    _, towers = loading.load_towers(family, Settings("model", device="cpu"))
    return towers


@pytest.fixture
async def stub(monkeypatch, tmp_path_factory):
    towers = load_towers(monkeypatch, image=DOUBLING, video=MASKING, audio=COUNTING)
    server = Server(Settings("model", uds=str(tmp_path_factory.mktemp("uds") / "socket")))
    batcher = Batcher(server.watchdog, SharedCores(None))
    service = servicer.EncoderServicer(
        towers, EncoderCache(1000, InputBudget(1000)), batcher, StreamPool(towers["audio"], 2)
    )
    encoder_pb2_grpc.add_EncoderServiceServicer_to_server(service, server.grpc)
    await server.grpc.start()
    async with grpc.aio.insecure_channel(server.address) as channel:
        yield encoder_pb2_grpc.EncoderServiceStub(channel)
    await server.grpc.stop(0)


def chunk_of(values):
    return to_chunk(from_torch(torch.tensor(values, dtype=torch.float32)))


def values_of(chunk):
    return fake_towers.to_list(TensorAssembler(1000).add(chunk))


def named_inputs(*names_and_values):
    """The messages of these tensors. Each is cut in two, and only its first chunk has its name."""
    requests = []
    for index, (name, values) in enumerate(names_and_values):
        chunk = chunk_of(values)
        second_chunk = TensorChunk(data=chunk.data[2:])
        chunk.data = chunk.data[:2]
        has_next_input = index < len(names_and_values) - 1
        requests.append(EncodeRequest(input=chunk, input_name=name, has_next_input=has_next_input))
        requests.append(EncodeRequest(input=second_chunk))
    return requests


async def encode(stub, modality, input_requests, key_prefix=""):
    call = stub.Encode()
    await send(call, EncodeRequest(key=f"{key_prefix}key of {modality}", modality=modality))
    response = await call.read()
    if response.input_wanted:
        for request in input_requests:
            await send(call, request)
        await call.done_writing()
        response = await call.read()
    return values_of(response.embeddings), response.cache_hit


def test_a_tower_that_two_modalities_share_is_loaded_once(monkeypatch):
    towers = load_towers(monkeypatch, image=MASKING, video=MASKING, audio=DOUBLING)
    assert towers["image"] is towers["video"]
    assert isinstance(towers["audio"], fake_towers.DoublingTower)


async def test_each_modality_goes_to_its_own_tower_with_its_named_tensors(stub):
    video = named_inputs(("pixel_mask", MASK), ("pixel_values", PIXELS))
    assert await encode(stub, "video", video) == ([1, 2, 0, 0, 10, 12], False)
    assert await encode(stub, "image", named_inputs(("pixel_values", MASK))) == ([2, 0, 4], False)
    assert await encode(stub, "video", []) == ([1, 2, 0, 0, 10, 12], True)


async def test_only_a_warm_up_key_gets_a_warm_up_pass(stub, monkeypatch):
    def report_warm_up(self, items):
        yield
        return [torch.tensor([[float(is_warming_up.get())]])]

    monkeypatch.setattr(fake_towers.DoublingTower, "encode", report_warm_up)
    inputs = named_inputs(("pixel_values", [[5]]))
    assert await encode(stub, "image", inputs, key_prefix=WARM_UP_KEY_PREFIX) == ([1], False)
    assert await encode(stub, "image", inputs) == ([0], False)


async def test_an_older_tokenizer_gets_the_first_modality_and_the_first_input(stub):
    assert await encode(stub, "", [EncodeRequest(input=chunk_of([[4]]))]) == ([8], False)


async def test_a_streaming_tower_is_served_beside_the_others(stub):
    call = stub.EncodeStream()
    await call.write(EncodeStreamRequest(input=chunk_of([[10], [10], [10]])))
    assert values_of((await call.read()).embeddings) == [10, 11, 12]
    assert await encode(stub, "image", named_inputs(("pixel_values", [[1]]))) == ([2], False)
    await call.write(EncodeStreamRequest(input=chunk_of([[20]])))
    assert values_of((await call.read()).embeddings) == [23]
    call.cancel()


@pytest.mark.parametrize(
    ("modality", "requests", "problem"),
    [
        ("smell", [], "this model takes ['image', 'video', 'audio'], not 'smell'"),
        ("audio", [], "the audio tower takes only streams"),
        ("video", named_inputs(("pixel_values", PIXELS)), "'pixel_mask'], not ['pixel_values']"),
        ("video", named_inputs(("pixels", PIXELS)), "'pixel_mask'], not 'pixels'"),
        ("video", named_inputs(("pixel_mask", MASK), ("pixel_mask", MASK)), "pixel_mask was sent twice"),
        ("video", named_inputs(("pixel_values", PIXELS), ("pixel_mask", PIXELS)), "not (2,), in pixel_mask"),
        ("video", named_inputs(("pixel_values", PIXELS), ("pixel_mask", [[1]])), "agree in their first axis"),
        (
            "video",
            named_inputs(("pixel_values", PIXELS), ("pixel_mask", MASK))[:2],
            "the stream ended before",
        ),
    ],
)
async def test_a_bad_item_is_refused(stub, modality, requests, problem):
    with pytest.raises(grpc.aio.AioRpcError) as error:
        await encode(stub, modality, requests)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert problem in error.value.details()


async def test_the_size_limit_is_for_all_of_an_items_tensors_together(stub, monkeypatch):
    requests = named_inputs(("pixel_values", PIXELS), ("pixel_mask", MASK))
    monkeypatch.setattr(servicer, "MAX_TOWER_INPUT_BYTES", 35)
    with pytest.raises(grpc.aio.AioRpcError, match="the limit is"):
        await encode(stub, "video", requests)
    monkeypatch.setattr(servicer, "MAX_TOWER_INPUT_BYTES", 36)
    await encode(stub, "video", requests)
