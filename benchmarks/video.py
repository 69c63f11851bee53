"""Times videos through a server of SmolVLM2: PYTHONPATH=tests python benchmarks/video.py

Each video is 640 x 360 H.264 at 24 frames a second, with a keyframe every 250, and 8 of its frames are used.
"""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from support import image_files
from support.chat_api import chat, image_part, user, video_part
from support.models import SMOLVLM2
from support.processes import Serve
from triptych.bench.workloads import make_video
from triptych.core.sizes import format_size

OPTIONS = {"media_io_kwargs": {"video": {"num_frames": 8}}}


def first_token_seconds(server: Serve, *parts: dict | str) -> float:
    start = time.perf_counter()
    chat(server, messages=[user(*parts)], max_tokens=1, extra_body=OPTIONS)
    return time.perf_counter() - start


def peak_worker_bytes(tokenizer: psutil.Process, is_done: threading.Event) -> int:
    peak = 0
    while not is_done.wait(0.01):
        for worker in tokenizer.children():
            try:
                if "worker_main" in worker.cmdline()[-1]:
                    peak = max(peak, worker.memory_info().rss)
            except (psutil.Error, IndexError):
                continue
    return peak


def report_length(server: Serve, rng: random.Random, seconds: int) -> None:
    data = make_video(rng, seconds)
    part = video_part(data)
    [tokenizer] = server.service_processes("tokenizer")
    is_done = threading.Event()
    worker_seconds = -server.metric_total("triptych_media_worker_seconds_sum")
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_worker_bytes, tokenizer, is_done)
        first = first_token_seconds(server, part, "What happens?")
        is_done.set()
    worker_seconds += server.metric_total("triptych_media_worker_seconds_sum")
    second = first_token_seconds(server, part, "Which colors are there?")
    print(
        f"{seconds} s, {format_size(len(data))}: first token after {first:.2f} s, "
        f"of which {worker_seconds:.2f} s "
        f"in subprocesses with {format_size(peak.result() - len(data))} beyond the file; "
        f"a second question {second:.3f} s ({first / second:.0f} times sooner)"
    )


def report_neighbours(server: Serve, rng: random.Random) -> None:
    part = video_part(make_video(rng, 10))
    alone = first_token_seconds(server, image_part(image_files.noise(1)), "What is it?")

    def longest_pause() -> float:
        chunks = chat(server, stream=True, max_tokens=400, extra_body={"ignore_eos": True})
        arrivals = [time.perf_counter() for _ in chunks]
        return max(later - earlier for earlier, later in itertools.pairwise(arrivals[1:]))

    with ThreadPoolExecutor(2) as pool:
        pause = pool.submit(longest_pause)
        whole = pool.submit(first_token_seconds, server, part, "What happens?")
        time.sleep(1.5)
        beside = first_token_seconds(server, image_part(image_files.noise(2)), "What is it?")
    print(
        f"beside a video that takes {whole.result():.2f} s: a picture {beside:.2f} s ({alone:.2f} s alone), "
        f"a stream's longest pause {pause.result():.2f} s"
    )


if __name__ == "__main__":
    generator = random.Random(0)
    with Serve(SMOLVLM2, "--served-model-name=model") as smolvlm2:
        first_token_seconds(smolvlm2, video_part(make_video(generator, 1)), "Hello")
        for length in (3, 30, 300):
            report_length(smolvlm2, generator, length)
        report_neighbours(smolvlm2, generator)
