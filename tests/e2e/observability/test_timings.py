"""The timings that a caller gets add up, and say where the time went."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import audio_files, image_files
from support.chat_api import greedy_request, image_part, user
from support.processes import eventually
from triptych.client import image, message

CHAT = "/v1/chat/completions"


def picture_request(seed, question="Hi", **fields):
    messages = [user(question, image_part(image_files.noise(seed)))]
    return greedy_request(messages=messages, include_timings=True, ignore_eos=True, **fields)


def assert_adds_up(timings):
    phases = [value for name, value in timings.items() if name.endswith("_ms") and name != "total_ms"]
    assert sum(phases) == pytest.approx(timings["total_ms"], abs=0.1)


def test_a_second_question_skips_the_encoder(server):
    first, second = (server.http.post(CHAT, json=picture_request(11, text)) for text in ("What?", "Why?"))
    for response, num_hits in [(first, 0), (second, 1)]:
        timings = response.json()["timings"]
        assert_adds_up(timings)
        assert (timings["encoder_items"], timings["encoder_cache_hits"]) == (1, num_hits)
        header = response.headers["server-timing"]
        assert f'encoder_cache;desc="{num_hits} of 1"' in header
        assert f"decode;dur={timings['decode_ms']:.2f}" in header
    assert second.json()["timings"]["encode_ms"] == 0
    assert "timings" not in server.http.post(CHAT, json=greedy_request()).json()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, picture_request(12)),
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 5}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
        ("/v1/messages", {"messages": [user("Hello")], "max_tokens": 5}),
    ],
)
def test_a_stream_ends_with_the_timings(server, path, body):
    text = server.http.post(
        path, json=body | {"model": "model", "stream": True, "include_timings": True}
    ).text
    [timings_text] = re.findall(r'"timings": ?({.*?})', text)
    assert_adds_up(json.loads(timings_text))
    assert json.loads(timings_text)["decode_ms"] > 0


def test_a_transcription_has_timings(server):
    files = {"file": audio_files.saved(audio_files.warble(3, 2))}
    form = {"model": "speech", "include_timings": "true"}
    timings = server.http.post("/v1/audio/transcriptions", data=form, files=files).json()["timings"]
    assert_adds_up(timings)
    assert timings["encoder_items"] == 1


def test_grpc_has_timings(server):
    with server.client() as client:
        *_, last = client.generate([message("user", image(image_files.noise(13)))], max_tokens=5)
    seconds = {field.name: value for field, value in last.timings.ListFields() if isinstance(value, float)}
    assert seconds.pop("total") == pytest.approx(sum(seconds.values()))
    assert last.timings.encoder_items == 1


def test_a_wait_for_the_encoder_is_not_the_decoders_queue(server, stalled):
    with ThreadPoolExecutor() as pool, stalled("encoder"):
        response = pool.submit(server.http.post, CHAT, json=picture_request(14))
        eventually(lambda: server.counters("decoder")["requests"])
        time.sleep(0.5)
    timings = response.result().json()["timings"]
    assert timings["encoder_queue_ms"] > 400 > timings["queue_ms"]
