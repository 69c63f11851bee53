"""Sends mixed requests to a `triptych serve` whose encoders and decoders are killed and paused meanwhile."""

import contextlib
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil

from support import audio_files, image_files, speaker
from support.chat_api import image_part, user
from support.processes import Serve, eventually, suspended

LONG_ARRAY_SCHEMA = {"type": "array", "items": {"enum": ["left", "right", 3]}, "minItems": 60, "maxItems": 80}
"""A JSON schema that forces a long answer, so that a fault is likely to fall in the middle of it."""

_FLAGS = """
    --encoder-replicas 2 --decoder-replicas 2 --threads 1 --peer-timeout 2 --failover-timeout 180
    --kv-cache-memory-bytes 96MiB --encoder-cache-bytes 1MiB --max-segment-seconds 20
"""
_NUM_CLIENTS = 8
_NUM_CHAT_REQUESTS = 12
_NUM_MEMORY_SAMPLES = 5
_PAUSE_SECONDS = 4
"""Twice --peer-timeout, so that a paused stage is taken to be lost."""


def run(vision_model, voxtral_model, whisper_model=None, *, num_requests, fault_interval):
    """Runs the load with a fault every `fault_interval` seconds, and returns a dict of results.

    Its `failures` lists the valid requests that failed, or whose answer differed from a run without faults.
    """
    requests = [_chat_request(vision_model, seed) for seed in range(_NUM_CHAT_REQUESTS)]
    requests += _transcription_requests(voxtral_model, whisper_model)
    models = [model for model in (vision_model, voxtral_model, whisper_model) if model]

    with Serve(*models, *_FLAGS.split()) as server:
        load = _Load(server, requests, num_requests)
        num_replicas = len(server.service_processes("encoder", "decoder"))
        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            injector = pool.submit(_inject_faults, server, fault_interval, done)
            try:
                load.run()
            finally:
                done.set()
        fault_counts = injector.result()

        eventually(lambda: server.metric_total("triptych_usable_replicas") == num_replicas, 120)
        eventually(lambda: server.metric_total("triptych_requests_in_flight") == 0)
        eventually(lambda: server.metric_total("vllm:kv_cache_usage_perc") == 0)
        load.sample_memory()
        stages = server.service_processes("encoder", "decoder")
        return {
            "failures": load.failures,
            **fault_counts,
            "failovers": server.metric_total("triptych_failovers_total"),
            "gateway_and_tokenizers_mib": load.memory_mib,
            "largest_stage_mib": max(stage.memory_info().rss for stage in stages) >> 20,
            "tracebacks": server.output.count("Traceback"),
        }


class _Load:
    """Sends requests from several threads, and compares each answer with the one from before any fault."""

    def __init__(self, server, requests, num_requests):
        self._server = server
        self._requests = requests
        self._num_requests = num_requests
        self._expected = [_send(server, request, stream=False) for request in requests]
        structured_answer = self._expected[2][0]
        assert len(json.loads(structured_answer)) >= LONG_ARRAY_SCHEMA["minItems"]
        self._never_killed = server.service_processes("gateway", "tokenizer")
        self.failures = []
        self.memory_mib = []
        """The resident memory of the gateway and the tokenizers together, sampled through the run."""

    def run(self):
        rng = random.Random(0)
        request_indices = [rng.randrange(len(self._requests)) for _ in range(self._num_requests)]
        with ThreadPoolExecutor(_NUM_CLIENTS) as pool:
            list(pool.map(self._send_one, range(self._num_requests), request_indices))

    def sample_memory(self):
        rss_bytes = sum(process.memory_info().rss for process in self._never_killed)
        self.memory_mib.append(round(rss_bytes / 2**20))

    def _send_one(self, number, request_index):
        """Sends the `number`th request. One in 20 disconnects early, and another one in 20 is invalid."""
        if number % (self._num_requests // _NUM_MEMORY_SAMPLES) == 0:
            self.sample_memory()
        chat_request = self._requests[request_index % _NUM_CHAT_REQUESTS]
        try:
            if number % 20 == 0:
                _disconnect_early(self._server, chat_request)
            elif number % 20 == 10:
                _send_invalid_image(self._server, chat_request)
            else:
                answer = _send(self._server, self._requests[request_index], stream=number % 2 == 1)
                if answer != self._expected[request_index]:
                    self.failures.append(f"request {number} differs")
        except (openai.APIError, httpx.HTTPError) as error:
            self.failures.append(f"request {number}: {error}")


def _chat_request(model, seed):
    """Returns a repeatable request whose prompt length, image and sampling options depend on `seed`."""
    parts = [f"Question {seed}" + " word" * 40 * (seed % 4)]
    if seed % 2:
        parts.append(image_part(image_files.noise(seed), "auto"))
    sampling_options = [
        {"temperature": 0},
        {"seed": seed, "n": 3, "frequency_penalty": 0.5},
        {"seed": seed, "extra_body": {"guided_json": LONG_ARRAY_SCHEMA}},
    ]
    return {"model": str(model), "messages": [user(*parts)], "max_tokens": 300} | sampling_options[seed % 3]


def _transcription_requests(voxtral_model, whisper_model):
    requests = []
    for seconds in (3, 9, 30):
        samples = audio_files.warble(seconds, seconds)
        requests.append({"model": str(voxtral_model), "file": audio_files.saved(samples)})
    if whisper_model:
        for num_sentences in (1, 9):
            speech = speaker.say_with_pauses(speaker.sentences(num_sentences), [0.5] * num_sentences)
            requests.append({"model": whisper_model, "file": audio_files.saved(speech.samples)})
    return requests


def _send(server, request, *, stream):
    """Returns a transcript, or the text of each choice of a chat completion by its index."""
    if "file" in request:
        response = server.openai.audio.transcriptions.create(**request, stream=stream)
        if not stream:
            return response.text
        return "".join(getattr(event, "delta", "") for event in response)

    response = server.openai.chat.completions.create(**request, stream=stream)
    if not stream:
        return {choice.index: choice.message.content or "" for choice in response.choices}
    texts = {}
    for chunk in response:
        for choice in chunk.choices:
            texts[choice.index] = texts.get(choice.index, "") + (choice.delta.content or "")
    return texts


def _send_invalid_image(server, request):
    with contextlib.suppress(openai.BadRequestError):
        _send(server, request | {"messages": [user(image_part(b"junk"))]}, stream=True)
        raise AssertionError("a bad request was answered")


def _disconnect_early(server, request):
    with server.openai.chat.completions.create(**request, stream=True) as chunks:
        next(chunks)


def _inject_faults(server, interval, done):
    """Alternately kills and pauses a random encoder or decoder until `done` is set. Returns the counts."""
    rng = random.Random(1)
    counts = Counter()
    while not done.wait(interval):
        with contextlib.suppress(psutil.Error):
            stages = server.service_processes("encoder", "decoder")
            stage = stages[rng.randrange(len(stages))]
            if counts.total() % 2 == 0:
                counts["kills"] += 1
                stage.kill()
            else:
                counts["pauses"] += 1
                with suspended(stage):
                    done.wait(_PAUSE_SECONDS)
    return counts
