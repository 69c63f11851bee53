"""Mixed requests to a `triptych serve` whose encoders and decoders are killed and paused meanwhile."""

import contextlib
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil

from support import pictures, recordings, speaker
from support.processes import Serve, eventually, image_part, samples, user

SCHEMA = {"type": "array", "items": {"enum": ["left", "right", 3]}, "minItems": 60, "maxItems": 80}
_FLAGS = "--encoder-replicas 2 --decoder-replicas 2 --threads 1 --peer-timeout 2 --failover-timeout 180"
_POOLS = "--kv-cache-memory-bytes 96MiB --encoder-cache-bytes 1MiB --max-segment-seconds 20"


def _chat(model, seed):
    parts = [f"Question {seed}" + " word" * 40 * (seed % 4)]
    parts += [image_part(pictures.noise(seed), "auto")] * (seed % 2)
    options = [
        {"temperature": 0},
        {"seed": seed, "n": 3, "frequency_penalty": 0.5},
        {"seed": seed, "extra_body": {"guided_json": SCHEMA}},
    ][seed % 3]
    return {"model": str(model), "messages": [user(*parts)], "max_tokens": 300, **options}


def _answer(server, request, stream):
    if "file" in request:
        answer = server.openai.audio.transcriptions.create(**request, stream=stream)
        return "".join(getattr(event, "delta", "") for event in answer) if stream else answer.text
    answer, texts = server.openai.chat.completions.create(**request, stream=stream), ["", "", ""]
    for choice in (each for chunk in (answer if stream else [answer]) for each in chunk.choices):
        texts[choice.index] += (choice.delta if stream else choice.message).content or ""
    return texts


def _misbehave(server, request, number):
    if number % 20:
        with contextlib.suppress(openai.BadRequestError):
            _answer(server, request | {"messages": [user(image_part(b"junk"))]}, stream=True)
            raise AssertionError("a bad request was answered")
    else:
        with server.openai.chat.completions.create(**request, stream=True) as chunks:
            next(chunks)


def _disturb(server, rng, interval, done, events):
    while not done.wait(interval):
        with contextlib.suppress(psutil.Error):
            victims = server.children("encoder", "decoder")
            victim, kills = victims[rng.randrange(len(victims))], bool(events.total() % 2 == 0)
            events["kills" if kills else "pauses"] += 1
            if kills:
                victim.kill()
            else:
                victim.suspend()
                done.wait(4)
                victim.resume()


def run(vision, voxtral, whisper, count, interval):
    """Gives figures, among them the good requests that failed or differed from their undisturbed answers."""
    good = [_chat(vision, seed) for seed in range(12)]
    good += [
        {"model": str(voxtral), "file": recordings.saved(recordings.warble(each, each))}
        for each in (3, 9, 30)
    ]
    if whisper:
        talks = (speaker.talk(speaker.sentences(each), [0.5] * each) for each in (1, 9))
        good += [{"model": whisper, "file": recordings.saved(talk.samples)} for talk in talks]
    rng, done, events, failures, memory = random.Random(0), threading.Event(), Counter(), [], []
    with Serve(*filter(None, (vision, voxtral, whisper)), *_FLAGS.split(), *_POOLS.split()) as server:
        expected, stages = (
            [_answer(server, each, stream=False) for each in good],
            len(server.children("encoder", "decoder")),
        )
        assert len(json.loads(expected[2][0])) >= SCHEMA["minItems"]
        lasting = server.children("gateway", "tokenizer")

        def call(number, pick):
            if number % (count // 5) == 0:
                memory.append(round(sum(each.memory_info().rss for each in lasting) / 2**20))
            try:
                if number % 10 == 0:
                    _misbehave(server, good[pick % 12], number)
                elif _answer(server, good[pick], stream=bool(number % 2)) != expected[pick]:
                    failures.append(f"request {number} differs")
            except (openai.APIError, httpx.HTTPError) as error:
                failures.append(f"request {number}: {error}")

        with ThreadPoolExecutor(9) as pool:
            disturbing = pool.submit(_disturb, server, random.Random(1), interval, done, events)
            try:
                list(pool.map(call, range(count), [rng.randrange(len(good)) for _ in range(count)]))
            finally:
                done.set()
            disturbing.result()

        def total(name):
            return sum(each.value for each in samples(server.http.get("/metrics").text, name))

        eventually(lambda: total("triptych_usable_replicas") == stages, 120)
        eventually(lambda: total("vllm:kv_cache_usage_perc") == total("triptych_requests_in_flight") == 0)
        memory.append(round(sum(each.memory_info().rss for each in lasting) / 2**20))
        return {
            "failures": failures,
            **events,
            "failovers": total("triptych_failovers_total"),
            "gateway_and_tokenizers_mib": memory,
            "largest_stage_mib": max(each.memory_info().rss for each in server.children("encoder", "decoder"))
            >> 20,
            "tracebacks": server.output.count("Traceback"),
        }
