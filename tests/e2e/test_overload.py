"""Under more load than it can take, the server bounds its queue and its memory, and still answers probes."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

from support import image_files
from support.chat_api import chat, chat_text, image_part, unread_request, user
from support.processes import eventually, suspended
from triptych.client import image, message

MAX_CONCURRENT_REQUESTS = 24
"""The limit that the `pods` fixture sets."""


def test_full_queue_rejects_requests_but_still_lists_models(pods):
    messages = [user("Hello", image_part(image_files.noise(101)))]
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool, suspended(pods.commands["encoder"].process):
        queued = [pool.submit(chat_text, pods, messages=messages) for _ in range(MAX_CONCURRENT_REQUESTS)]
        eventually(lambda: pods.counters("decoder")["requests"] == MAX_CONCURRENT_REQUESTS)
        with pytest.raises(openai.RateLimitError, match="--max-concurrent-requests"):
            chat(pods)
        assert [model.id for model in pods.openai.models.list()] == ["model", "alias"]
    assert len({future.result() for future in queued}) == 1


def test_a_request_is_answered_while_anothers_choices_fill_the_decoder(pods):
    expected = chat_text(pods)
    tokens_before = pods.counters("decoder")["computed_tokens"]
    with unread_request(pods, n=16, max_tokens=1400, ignore_eos=True):
        eventually(lambda: pods.counters("decoder")["requests"] == 16)
        assert chat_text(pods) == expected
        # Behind the choices, it would have waited for over 20,000 tokens.
        assert pods.counters("decoder")["computed_tokens"] < tokens_before + 8 * 1400


@pytest.mark.slow
def test_unread_stream_is_buffered_as_tokens_and_not_as_json(pods):
    rss_before = pods.rss_bytes("gateway", "tokenizer")
    tokens_before = pods.counters("decoder")["computed_tokens"]
    # Read to its end, this answer is over 15 MB of JSON.
    options = {"n": 4, "max_tokens": 2900, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with unread_request(pods, stream=True, **options):
        eventually(lambda: pods.counters("decoder")["computed_tokens"] > tokens_before + 4 * 2900, 120)
        assert pods.rss_bytes("gateway", "tokenizer") - rss_before < 12e6


@pytest.mark.slow
def test_memory_levels_off_at_the_cache_budgets_over_hundreds_of_images(pods):
    def send_images(seeds):
        with pods.client() as client:
            for seed in seeds:
                messages = [message("user", image(image_files.noise(seed), detail="low"))]
                list(client.generate(messages, max_tokens=1))

    send_images(range(1000, 1100))
    rss_before = {stage: pods.rss_bytes(stage) for stage in ("tokenizer", "encoder", "decoder")}
    send_images(range(1100, 1400))

    assert 190_000 < pods.counters("encoder")["cache_bytes"] <= 200_000
    # Keeping the 300 inputs would take 33 MB, and their blocks 10 MB.
    for stage, before in rss_before.items():
        assert pods.rss_bytes(stage) - before <= 8_000_000, stage


@pytest.mark.slow
def test_health_probes_are_answered_while_large_images_are_decoded(pods):
    large = image_part(image_files.saved(Image.new("RGB", (6000, 6000), "teal")))
    num_probes = 0
    with ThreadPoolExecutor(8) as pool:
        requests = [pool.submit(chat, pods, messages=[user(large)], max_tokens=1) for _ in range(8)]
        while not any(future.done() for future in requests):
            assert pods.is_healthy()
            num_probes += 1
    assert num_probes >= 10
    assert all(future.result().choices for future in requests)
