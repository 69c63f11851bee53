"""How the services work together: caching, cancellation, health and memory."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from PIL import Image

from support import pictures
from support.collector import Collector
from support.oracle import ChatOracle
from support.processes import Pods, eventually, image_part, user
from triptych.client import image, message

ENDLESS = {"max_tokens": 2900, "ignore_eos": True}


def health(pods, service):
    with pods.channel(service) as channel:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


@pytest.mark.parametrize(
    ("service", "name"),
    [
        ("tokenizer", "triptych.v1.InferenceService"),
        ("tokenizer", "triptych.v1.TokenizerService"),
        ("encoder", "triptych.internal.v1.EncoderService"),
        ("decoder", "triptych.internal.v1.DecoderService"),
    ],
)
def test_health_and_reflection(pods, service, name):
    assert health(pods, service) == "SERVING"
    with pods.channel(service) as channel:
        assert name in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_eight_requests_run_the_tower_once_and_a_second_turn_not_at_all(pods, tiny_idefics3):
    picture, before = image(pictures.noise(1), detail="low"), pods.counters("encoder")["encoded_sequences"]
    conversations = [[message("user", f"Question {index}", picture)] for index in range(8)]
    second_turn = [*conversations[0], message("assistant", "Yes."), message("user", "Why?")]
    with pods.client() as client, ThreadPoolExecutor(8) as pool:

        def answer(conversation):
            return [
                token
                for piece in client.generate(conversation, temperature=0, max_tokens=6)
                for token in piece.token_ids
            ]

        answers = list(pool.map(answer, conversations))
        assert pods.counters("encoder")["encoded_sequences"] == before + 1
        answers.append(answer(second_turn))
        assert pods.counters("encoder")["encoded_sequences"] == before + 1
    oracle = ChatOracle(tiny_idefics3)
    assert answers == [oracle.tokens(each, 6) for each in (*conversations, second_turn)]


def test_quick_tokens_travel_together(pods):
    with pods.client() as client:
        sizes = [len(piece.token_ids) for piece in client.generate("Hello", max_tokens=500, ignore_eos=True)]
    assert sum(sizes) == 500
    assert len(sizes) < 100


def test_media_larger_than_grpcs_default_message_passes(pods):
    large = pictures.saved(pictures.noise_image(2, (1500, 1500)), "BMP")
    with pods.client() as client:
        assert client.encode(image(large)).shape == (37 * 36, 48)
        whole = client.encode(image(large), mm_processor_kwargs='{"do_image_splitting": false}')
        assert whole.shape == (36, 48)


@contextlib.contextmanager
def hanging_up(pods, stream, *parts, **options):
    """Sends a request, and closes the connection when the block ends."""
    connection = http.client.HTTPConnection("127.0.0.1", pods.port)
    body = {"model": "model", "messages": [user(*parts)], "stream": stream} | ENDLESS | options
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    with contextlib.closing(connection):
        yield


def computed(pods):
    return pods.counters("decoder")["computed_tokens"]


@pytest.mark.parametrize("stream", [False, True])
class TestHangingUp:
    def test_while_decoding(self, pods, stream):
        before = computed(pods)
        with hanging_up(pods, stream, "Hello"):
            eventually(lambda: computed(pods) > before + 30)
        eventually(pods.is_idle)
        assert computed(pods) < before + 2900

    def test_while_prefilling(self, pods, stream):
        before = computed(pods)
        with hanging_up(pods, stream, f"{stream}" + " word" * 3000, max_tokens=1):
            eventually(lambda: computed(pods) > before)
        eventually(pods.is_idle)
        assert computed(pods) < before + 3000

    def test_while_queued(self, pods, stream):
        def requests():
            counters = pods.counters("decoder")
            return counters["running_requests"], counters["requests"]

        with hanging_up(pods, False, "One"), hanging_up(pods, False, "Two"):
            eventually(lambda: requests() == (2, 2))
            with hanging_up(pods, stream, "Three"):
                eventually(lambda: requests() == (2, 3))
            eventually(lambda: requests() == (2, 2))

    def test_while_encoding(self, pods, stream):
        before = computed(pods), pods.counters("encoder")["encoded_sequences"]
        parts = [image_part(pictures.noise(10 + 2 * stream + index), "auto") for index in range(2)]
        with hanging_up(pods, stream, *parts, max_tokens=1):
            eventually(lambda: pods.counters("encoder")["items_in_flight"])
        eventually(pods.is_idle)
        assert computed(pods) == before[0]
        assert pods.counters("encoder")["encoded_sequences"] < before[1] + 2 * 37


def test_a_client_that_stops_reading_holds_no_more_than_its_tokens(pods):
    def memory():
        return sum(pods.commands[each].process.memory_info().rss for each in ("gateway", "tokenizer"))

    before, tokens = memory(), computed(pods)
    # Read to its end, this answer is over 15 MB of JSON.
    with hanging_up(pods, True, "Hello", n=4, logprobs=True, top_logprobs=20):
        eventually(lambda: computed(pods) > tokens + 4 * 2900, 120)
        assert memory() - before < 12e6


@pytest.mark.parametrize("size", [(1, 1), (40, 3), (3, 40), (4000, 2)])
def test_a_picture_of_any_shape_is_answered(pods, size):
    with pods.client() as client:
        assert list(client.generate([message("user", image(pictures.noise(3, size)))], max_tokens=1))


def test_a_deadline_or_a_closed_generator_stops_the_decoder(pods):
    before = computed(pods)
    with pods.client() as client:
        with pytest.raises(grpc.RpcError) as caught:
            list(client.generate("Hello", timeout=0.1, **ENDLESS))
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        with contextlib.closing(client.generate("Hello", **ENDLESS)) as pieces:
            next(pieces)
        eventually(pods.is_idle)
    assert computed(pods) < before + 2900


def test_the_decoder_learns_the_deadline_and_needs_no_tokenizer_to_keep_it(pods):
    before, tokenizer = computed(pods), pods.commands["tokenizer"].process
    with pods.client() as client:
        pieces = client.generate("Hello", timeout=0.5, **ENDLESS)
        next(pieces)
        tokenizer.suspend()
        try:
            eventually(pods.is_idle)
        finally:
            tokenizer.resume()
    assert computed(pods) < before + 2900


def test_hundreds_of_pictures_level_off_at_the_cache_budgets(pods):
    def send(seeds):
        with pods.client() as client:
            for seed in seeds:
                list(
                    client.generate(
                        [message("user", image(pictures.noise(seed), detail="low"))], max_tokens=1
                    )
                )
        return {
            name: pods.commands[name].process.memory_info().rss
            for name in ("tokenizer", "encoder", "decoder")
        }

    early, late = send(range(1000, 1100)), send(range(1100, 1400))
    assert 190_000 < pods.counters("encoder")["cache_bytes"] <= 200_000
    # Keeping the 300 inputs would take 33 MB, and their blocks 10 MB.
    assert {name: growth for name in early if (growth := late[name] - early[name]) > 8_000_000} == {}


def test_probes_are_answered_while_large_pictures_are_read(pods):
    large = image_part(pictures.saved(Image.new("RGB", (6000, 6000), "teal")))
    request = {"model": "model", "messages": [user(large)], "max_tokens": 1}
    with ThreadPoolExecutor(8) as pool:
        burst = [pool.submit(pods.openai.chat.completions.create, **request) for _ in range(8)]
        probes = 0
        while not any(each.done() for each in burst):
            assert pods.is_healthy()
            probes += 1
    assert probes >= 10
    assert all(each.result().choices for each in burst)


def test_a_frozen_decoder_makes_the_server_unready_and_requests_wait_for_it(pods):
    decoder = pods.commands["decoder"].process
    with ThreadPoolExecutor(1) as pool:
        decoder.suspend()
        try:
            eventually(lambda: not pods.is_healthy(), 15)
            request = {"model": "model", "messages": [user("Hello")], "max_tokens": 1}
            waiting = pool.submit(pods.openai.chat.completions.create, **request)
            eventually(
                lambda: 'triptych_requests_in_flight{stage="gateway"} 1' in pods.http.get("/metrics").text
            )
        finally:
            decoder.resume()
    assert waiting.result().choices


def test_services_come_and_go_in_any_order(tiny_idefics3, monkeypatch):
    with (
        Collector() as collector,
        Pods(tiny_idefics3, tokenizer=["--failover-timeout", 1]) as pods,
        pods.client() as client,
    ):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{collector.address}")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        pods.start("gateway", "tokenizer", "encoder")
        pods.commands["encoder"].wait_for("serving on")
        pods.commands["tokenizer"].wait_for("waiting for the encoder and the decoder")

        def encode():
            with contextlib.suppress(grpc.RpcError):
                return client.encode(image(pictures.noise(0), detail="low"))
            return None

        assert eventually(encode).shape == (36, 48)
        assert (health(pods, "tokenizer"), pods.is_healthy()) == ("NOT_SERVING", False)

        pods.start("decoder")
        eventually(pods.is_healthy, 120)
        request = {"model": "model", "messages": [user(image_part(pictures.noise(1)))]}
        pods.openai.chat.completions.create(**request, max_tokens=1)
        assert eventually(lambda: collector.whole_trace("POST /v1/chat/completions"))

        stream = pods.openai.chat.completions.create(**request, stream=True, extra_body=ENDLESS)
        pods.commands["decoder"].process.kill()
        with pytest.raises(openai.APIError, match="the decoder is not reachable"):
            list(stream)


def test_a_stage_with_other_weights_is_not_used(pods, tiny_llama):
    with Pods(tiny_llama) as strangers:
        strangers.ports |= {stage: pods.ports[stage] for stage in ("encoder", "decoder")}
        strangers.start("tokenizer")
        strangers.commands["tokenizer"].wait_for("has the revision")
        assert health(strangers, "tokenizer") == "NOT_SERVING"
