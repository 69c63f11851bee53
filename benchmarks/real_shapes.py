"""Compares the server with transformers on random checkpoints in the true shapes of today's models.

PYTHONPATH=tests python benchmarks/real_shapes.py FOLDER [MODEL ...]

The checkpoints are written to FOLDER once, and take 6 GB. Triptych is timed through HTTP, transformers as a
library. It exits with 1 if a target is missed, or if a process outgrows the peak that `triptych check` plans.
"""

import argparse
import io
import json
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support import image_files, qwen3_vl
from support.chat_api import image_part, user
from support.isolation import peak_rss_bytes, planned_peak_bytes
from support.processes import Serve
from support.published import PUBLISHED
from support.published_qwen3_5 import PUBLISHED_QWEN3_5
from triptych.core.sizes import format_size

MODELS = ("Qwen3-VL-2B", "Qwen3.5-0.8B")
DECODE_TOKENS = 48
PROMPT_TOKENS = 1000
PICTURE_SIZE = (1152, 896)
"""1.03 megapixels, which make 1,008 tokens."""
QUESTION = "What is this?"
TARGETS = {"decode": 2.0, "prompt": 1.0, "picture": 1.0}
"""The least speed-up of each workload."""


def save(name: str, folder: Path) -> None:
    """Writes a checkpoint of random bfloat16 weights, with a tokenizer that has a token for each byte."""
    folder.mkdir(parents=True, exist_ok=True)
    config = (PUBLISHED | PUBLISHED_QWEN3_5)[name][0] | qwen3_vl.save_tokenizer_and_processor(folder)
    torch.manual_seed(0)
    built = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    transformers.AutoModelForImageTextToText.from_config(built, dtype=torch.bfloat16).save_pretrained(folder)


def random_tokens(seed: int, count: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 100_000), k=count)


def median_seconds(run: Callable[[int], object], repeats: int) -> float:
    """Times `run(seed)`. Each seed gives a new input, so that no cache helps."""
    durations = []
    for seed in range(repeats):
        start = time.perf_counter()
        run(seed)
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def seconds_per_token(complete: Callable[[list[int], int], object], repeats: int) -> float:
    """Returns the time of one decode step, without that of the short prompt before it."""
    complete(random_tokens(-1, 16), 4)
    first = median_seconds(lambda seed: complete(random_tokens(100 + seed, 16), 1), repeats)
    whole = median_seconds(lambda seed: complete(random_tokens(200 + seed, 16), 1 + DECODE_TOKENS), repeats)
    return (whole - first) / DECODE_TOKENS


def time_triptych(folder: Path, pictures: list[bytes]) -> tuple[dict[str, float], dict[str, int]]:
    """Returns the seconds of each workload, and the peak memory of each service."""
    with Serve(folder, "--served-model-name", "model") as server:
        client = server.openai.with_options(timeout=1200)

        def complete(prompt: list[int], max_tokens: int) -> None:
            options = {"max_tokens": max_tokens, "temperature": 0, "extra_body": {"ignore_eos": True}}
            completion = client.completions.create(model="model", prompt=prompt, **options)
            assert completion.usage.completion_tokens == max_tokens

        def ask(seed: int) -> None:
            messages = [user(image_part(pictures[seed], "auto"), QUESTION)]
            client.chat.completions.create(model="model", messages=messages, max_tokens=1, temperature=0)

        repeats = len(pictures)
        seconds = {
            "decode": seconds_per_token(complete, repeats),
            "prompt": median_seconds(lambda seed: complete(random_tokens(seed, PROMPT_TOKENS), 1), repeats),
            "picture": median_seconds(ask, repeats),
        }
        peaks = {}
        for service in ("tokenizer", "encoder", "decoder"):
            [process] = server.service_processes(service)
            peaks[service] = peak_rss_bytes(process)
    return seconds, peaks


def time_transformers(folder: Path, pictures: list[bytes], dtype: torch.dtype) -> dict[str, float]:
    """Returns the seconds of decoding for bfloat16, and of the other workloads for float32."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def complete(prompt: list[int], max_tokens: int, **inputs: torch.Tensor) -> None:
        options = {"max_new_tokens": max_tokens, "min_new_tokens": max_tokens, "do_sample": False}
        model.generate(input_ids=torch.tensor([prompt]), pad_token_id=0, **inputs, **options)

    def ask(seed: int) -> None:
        inputs = image_processor([Image.open(io.BytesIO(pictures[seed]))], return_tensors="pt")
        pads = "<|image_pad|>" * int(inputs["image_grid_thw"].prod() // 4)
        turn = f"<|vision_start|>{pads}<|vision_end|>{QUESTION}"
        prompt = tokenizer.encode(f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\n")
        is_image = torch.tensor([prompt]) == model.config.image_token_id
        complete(prompt, 1, mm_token_type_ids=is_image.int(), **inputs)

    repeats = len(pictures)
    if dtype == torch.bfloat16:
        return {"decode": seconds_per_token(complete, repeats)}
    complete(random_tokens(-1, 16), 1)
    return {
        "prompt": median_seconds(lambda seed: complete(random_tokens(seed, PROMPT_TOKENS), 1), repeats),
        "picture": median_seconds(ask, repeats),
    }


def in_subprocess(function: Callable, *arguments: object):
    """Calls a function in a process of its own, so that its memory and threads are gone afterwards."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(name: str, folder: Path, repeats: int) -> bool:
    """Prints one model's figures, and returns whether they meet the targets."""
    if not (folder / "model.safetensors").exists():
        in_subprocess(save, name, folder)
    pictures = [image_files.noise(seed, PICTURE_SIZE) for seed in range(repeats)]
    ours, peaks = time_triptych(folder, pictures)
    theirs = {}
    for dtype in (torch.bfloat16, torch.float32):
        theirs |= in_subprocess(time_transformers, folder, pictures, dtype)

    print(name)
    results = []
    for workload, target in TARGETS.items():
        speed_up = theirs[workload] / ours[workload]
        results.append(speed_up >= target)
        times = f"{ours[workload]:.3f} s against {theirs[workload]:.3f} s"
        print(f"  {workload}: {times}, {speed_up:.2f} times as fast (target {target})")
    planned = planned_peak_bytes([folder], [])
    for service, peak in peaks.items():
        limit = planned[str(folder), service]
        results.append(peak <= limit)
        print(f"  {service}: at most {format_size(peak)}, of {format_size(limit)} planned", flush=True)
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each workload, whose median counts")
    arguments = parser.parse_args()
    results = [compare(name, arguments.folder / name, arguments.repeats) for name in arguments.models]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
