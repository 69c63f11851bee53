"""A disconnect or a deadline ends a request's work in every stage, whatever phase the request is in."""

import contextlib

import grpc
import pytest

from support import image_files
from support.chat_api import image_part, unread_request, user
from support.processes import eventually, suspended

MAX_TOKENS = 2900
"""Nearly all that the KV cache of `pods` holds."""
LONG_ANSWER = {"max_tokens": MAX_TOKENS, "ignore_eos": True}
CROPS_PER_IMAGE = 37


def num_computed_tokens(pods):
    return pods.counters("decoder")["computed_tokens"]


@pytest.mark.parametrize("stream", [False, True])
class TestDisconnect:
    def test_during_decode(self, pods, stream):
        before = num_computed_tokens(pods)
        with unread_request(pods, stream=stream, **LONG_ANSWER):
            eventually(lambda: num_computed_tokens(pods) > before + 30)
        eventually(pods.is_idle)
        assert num_computed_tokens(pods) < before + MAX_TOKENS

    def test_during_prefill(self, pods, stream):
        before = num_computed_tokens(pods)
        # Each case starts with another word, so that it misses the prefix cache.
        prompt = f"{stream}" + " word" * 3000
        with unread_request(pods, stream=stream, messages=[user(prompt)], max_tokens=1):
            eventually(lambda: num_computed_tokens(pods) > before)
        eventually(pods.is_idle)
        assert num_computed_tokens(pods) < before + 3000

    def test_while_waiting(self, pods, stream):
        def has_requests(*, running, waiting):
            counters = pods.counters("decoder")
            return counters["running_requests"] == running and counters["requests"] == running + waiting

        with (
            unread_request(pods, messages=[user("One")], **LONG_ANSWER),
            unread_request(pods, messages=[user("Two")], **LONG_ANSWER),
        ):
            eventually(lambda: has_requests(running=2, waiting=0))
            with unread_request(pods, stream=stream, messages=[user("Three")], **LONG_ANSWER):
                eventually(lambda: has_requests(running=2, waiting=1))
            eventually(lambda: has_requests(running=2, waiting=0))

    def test_during_encoding(self, pods, stream):
        tokens_before = num_computed_tokens(pods)
        crops_before = pods.counters("encoder")["encoded_sequences"]
        # Each case has its own images, so that it misses the encoder cache.
        seeds = (12, 13) if stream else (10, 11)
        images = [image_part(image_files.noise(seed), "auto") for seed in seeds]
        with unread_request(pods, stream=stream, messages=[user(*images)], max_tokens=1):
            eventually(lambda: pods.counters("encoder")["items_in_flight"])
        eventually(pods.is_idle)
        assert num_computed_tokens(pods) == tokens_before
        assert pods.counters("encoder")["encoded_sequences"] < crops_before + 2 * CROPS_PER_IMAGE


def test_grpc_deadline_stops_the_decoder(pods):
    before = num_computed_tokens(pods)
    with pods.client() as client:
        with pytest.raises(grpc.RpcError) as caught:
            list(client.generate("Hello", timeout=0.1, **LONG_ANSWER))
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        eventually(pods.is_idle)
    assert num_computed_tokens(pods) < before + MAX_TOKENS


def test_closing_the_clients_generator_stops_the_decoder(pods):
    before = num_computed_tokens(pods)
    with pods.client() as client:
        with contextlib.closing(client.generate("Hello", **LONG_ANSWER)) as chunks:
            next(chunks)
        eventually(pods.is_idle)
    assert num_computed_tokens(pods) < before + MAX_TOKENS


@pytest.mark.slow
def test_decoder_enforces_the_deadline_while_the_tokenizer_is_frozen(pods):
    before = num_computed_tokens(pods)
    with pods.client() as client:
        chunks = client.generate("Hello", timeout=0.5, **LONG_ANSWER)
        next(chunks)
        with suspended(pods.commands["tokenizer"].process):
            eventually(pods.is_idle)
    assert num_computed_tokens(pods) < before + MAX_TOKENS
