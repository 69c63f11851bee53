"""Keeps the real models saturated, and reports each process's memory, threads and open files over time.

PYTHONPATH=tests python benchmarks/long_run.py MINUTES
"""

import contextlib
import itertools
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import openai
import psutil

from support import audio_files, image_files, speaker
from support.chat_api import image_part, user
from support.models import SMOLVLM, WHISPER
from support.processes import Serve, eventually, service_of

NUM_CLIENTS = 16
NUM_RESOURCE_SAMPLES = 10
WORKLOADS = ("text", "picture", "speech")


class Load:
    """Sends requests until a deadline. No two are alike, so the caches keep evicting."""

    def __init__(self, server: Serve, seconds: float) -> None:
        self._server = server
        self._speech = speaker.say_with_pauses(speaker.sentences(12), [0.5] * 12).samples
        self._request_numbers = itertools.count()
        self._deadline = time.monotonic() + seconds
        self.outcomes: Counter[str] = Counter()

    def run_client(self) -> None:
        """Sends one request after another. One in 20 is invalid, and another one in 20 disconnects early."""
        while time.monotonic() < self._deadline:
            number = next(self._request_numbers)
            workload = WORKLOADS[number % len(WORKLOADS)]
            behavior = {0: "bad", 10: "hung up"}.get(number % 20, "good")
            try:
                self._send(workload, number, is_invalid=behavior == "bad", disconnects=behavior == "hung up")
                outcome = "answered"
            except (openai.APIError, httpx.HTTPError, ValueError) as error:
                outcome = type(error).__name__
            self.outcomes[f"{behavior} {workload}: {outcome}"] += 1

    def _send(self, workload: str, seed: int, *, is_invalid: bool, disconnects: bool) -> None:
        if workload == "speech":
            stream = self._start_transcription(seed, is_invalid=is_invalid)
        else:
            stream = self._start_chat(seed, has_image=workload == "picture", is_invalid=is_invalid)
        with stream:
            if disconnects:
                next(stream, None)
                return
            *_, last = stream
        is_complete = last.text if workload == "speech" else last.choices[0].finish_reason
        if not is_complete:
            raise ValueError("the answer is incomplete")

    def _start_transcription(self, seed: int, *, is_invalid: bool) -> openai.Stream[Any]:
        num_samples = random.Random(seed).randrange(len(self._speech) // 8, len(self._speech))
        file = b"junk" if is_invalid else audio_files.saved(self._speech[:num_samples])
        return self._server.openai.audio.transcriptions.create(model=WHISPER, file=file, stream=True)

    def _start_chat(self, seed: int, *, has_image: bool, is_invalid: bool) -> openai.Stream[Any]:
        rng = random.Random(seed)
        parts = [" ".join(speaker.sentences(rng.randrange(1, 20), seed=seed))]
        if has_image:
            width = rng.randrange(100, 1200)
            height = rng.randrange(100, 900)
            parts.append(image_part(b"junk" if is_invalid else image_files.noise(seed, (width, height))))
        max_tokens = 10**6 if is_invalid and not has_image else rng.randrange(8, 96)
        return self._server.openai.chat.completions.create(
            model=SMOLVLM, messages=[user(*parts)], max_tokens=max_tokens, stream=True
        )


def resource_usage(process: psutil.Process) -> str:
    """Returns a process's resident MiB, threads and open files, separated by slashes."""
    return f"{process.memory_info().rss >> 20}/{process.num_threads()}/{process.num_fds()}"


def kv_cache_usage(server: Serve) -> float:
    """Returns the fraction of its KV cache that each decoder uses, summed."""
    return server.metric_total("vllm:kv_cache_usage_perc")


def run(server: Serve, seconds: float) -> None:
    load = Load(server, seconds)
    processes = [server.process, *server.process.children()]
    usage: dict[int, list[str]] = {process.pid: [] for process in processes}
    with ThreadPoolExecutor(NUM_CLIENTS) as pool:
        clients = [pool.submit(load.run_client) for _ in range(NUM_CLIENTS)]
        for _ in range(NUM_RESOURCE_SAMPLES):
            time.sleep(seconds / NUM_RESOURCE_SAMPLES)
            for process in processes:
                usage[process.pid].append(resource_usage(process))
    for client in clients:
        client.result()
    # Blocks that are never freed are reported below, with the other results.
    with contextlib.suppress(AssertionError):
        eventually(lambda: kv_cache_usage(server) == 0)

    for outcome, count in sorted(load.outcomes.items()):
        print(f"{count:6} {outcome}")
    print(f"blocks in use: {kv_cache_usage(server)}; tracebacks: {server.output.count('Traceback')}")
    print("MiB/threads/open files")
    for process in processes:
        name = "serve" if process is server.process else service_of(process)
        print(f"{name:10}", *usage[process.pid])


def main(minutes: float) -> None:
    # The encoder cache is small enough to fill early in the run.
    with Serve(SMOLVLM, WHISPER, "--encoder-cache-bytes", "16MiB") as server:
        run(server, seconds=60 * minutes)


if __name__ == "__main__":
    main(minutes=float(sys.argv[1]))
