"""The real models at saturation: PYTHONPATH=tests python benchmarks/long_run.py MINUTES"""

import contextlib
import itertools
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai

from support import pictures, recordings, speaker
from support.models import SMOLVLM, WHISPER
from support.processes import Serve, eventually, image_part, samples, user

CLIENTS, SAMPLES = 16, 10


def ask(server: Serve, kind: str, number: int, speech: np.ndarray, *, is_bad: bool, hangs_up: bool) -> None:
    """No two requests are alike, so the caches keep turning over."""
    rng = random.Random(number)
    if kind == "speech":
        file = recordings.saved(speech[: rng.randrange(len(speech) // 8, len(speech))])
        answer = server.openai.audio.transcriptions.create(
            model=WHISPER, file=b"junk" if is_bad else file, stream=True
        )
    else:
        parts = [" ".join(speaker.sentences(rng.randrange(1, 20), seed=number))]
        if kind == "picture":
            size = rng.randrange(100, 1200), rng.randrange(100, 900)
            parts.append(image_part(b"junk" if is_bad else pictures.noise(number, size)))
        length = 10**6 if is_bad and kind == "text" else rng.randrange(8, 96)
        answer = server.openai.chat.completions.create(
            model=SMOLVLM, messages=[user(*parts)], max_tokens=length, stream=True
        )
    with answer:
        events = list(itertools.islice(answer, 1 if hangs_up else None))
    if not (hangs_up or (events[-1].text if kind == "speech" else events[-1].choices[0].finish_reason)):
        raise ValueError("the answer is incomplete")


def main(server: Serve, seconds: float) -> None:
    speech = speaker.talk(speaker.sentences(12), [0.5] * 12).samples
    numbers, outcomes, end = itertools.count(), Counter(), time.monotonic() + seconds

    def load(_: int) -> None:
        while time.monotonic() < end:
            kind = ("text", "picture", "speech")[(number := next(numbers)) % 3]
            role = {0: "bad", 10: "hung up"}.get(number % 20, "good")
            try:
                ask(server, kind, number, speech, is_bad=role == "bad", hangs_up=role == "hung up")
                outcomes[f"{role} {kind}: answered"] += 1
            except (openai.APIError, httpx.HTTPError, ValueError) as error:
                outcomes[f"{role} {kind}: {type(error).__name__}"] += 1

    processes = [server.process, *server.process.children()]
    series: dict[int, list[str]] = {each.pid: [] for each in processes}
    with ThreadPoolExecutor(CLIENTS) as pool:
        running = pool.map(load, range(CLIENTS))
        for _ in range(SAMPLES):
            time.sleep(seconds / SAMPLES)
            for each in processes:
                series[each.pid].append(
                    f"{each.memory_info().rss >> 20}/{each.num_threads()}/{each.num_fds()}"
                )
        list(running)
    with contextlib.suppress(AssertionError):
        eventually(lambda: not blocks_in_use(server))
    print(*(f"{count:6} {name}" for name, count in sorted(outcomes.items())), sep="\n")
    print(f"blocks in use: {blocks_in_use(server)}; tracebacks: {server.output.count('Traceback')}")
    print("MiB/threads/open files")
    for each in processes:
        print(
            f"{(each.cmdline()[4:5] if each.ppid() == server.process.pid else ['serve'])[0]:10}",
            *series[each.pid],
        )


def blocks_in_use(server: Serve) -> float:
    return sum(each.value for each in samples(server.http.get("/metrics").text, "vllm:kv_cache_usage_perc"))


if __name__ == "__main__":
    # Small enough to fill early in the run.
    with Serve(SMOLVLM, WHISPER, "--encoder-cache-bytes", "16MiB") as serving:
        main(serving, 60 * float(sys.argv[1]))
