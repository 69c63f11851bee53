"""Runs one benchmark: generates the requests, sends them to the server, and returns the metrics."""

import asyncio
import itertools
import random
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from triptych.bench import workloads
from triptych.bench.backends import Backend, BenchmarkError, GrpcBackend, OpenAIBackend, Response
from triptych.bench.load_generator import LoadConfig, generate_load
from triptych.bench.metrics import calculate_metrics
from triptych.bench.stages import calculate_stage_metrics, read_busy_seconds
from triptych.bench.workloads import ChatRequest, EmbeddingRequest, Request
from triptych.core.redaction import redact

_LIST_MODELS_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class BenchmarkOptions:
    """The values of the flags of `triptych bench`, which `triptych bench --help` describes."""

    workload: Literal["text", "image", "video", "speech", "embed", "embed-image"]
    base_url: str
    address: str | None
    api_key: str | None = field(repr=False)
    model: str | None
    num_prompts: int
    max_concurrency: int | None
    request_rate: float | None
    input_words: int
    output_len: int
    images: tuple[Path, ...]
    images_per_prompt: int
    distinct_images: int | None
    detail: str
    video_seconds: int
    distinct_videos: int | None
    num_frames: int | None
    audio: tuple[Path, ...]
    language: str | None
    seed: int
    timeout: float
    batch_size: int = 1


async def run_benchmark(options: BenchmarkOptions) -> dict[str, Any]:
    """Runs the benchmark with a progress bar, and returns its options and metrics as `--json` writes them.

    Raises `BenchmarkError` only if the benchmark cannot start. Failed requests are counted in the metrics.
    """
    rng = random.Random(options.seed)
    try:
        requests = _make_requests(options, rng)
    except (OSError, RuntimeError) as error:
        raise BenchmarkError(f"cannot read the media: {error}") from None

    default_concurrency = None if options.request_rate else 1
    load_config = LoadConfig(
        max_concurrency=options.max_concurrency or default_concurrency,
        request_rate=options.request_rate,
        timeout=options.timeout,
    )
    backend = _make_backend(options)
    async with aclosing(backend):
        model = await _choose_model(backend, options)

        async def send(request: Request) -> Response:
            if isinstance(request, ChatRequest):
                return await backend.chat(model, request)
            if isinstance(request, EmbeddingRequest):
                return await backend.embed(model, request)
            return await backend.transcribe(model, request, options.language)

        busy_before = read_busy_seconds(await backend.scrape(), model)
        columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
        # The bar is redrawn rarely, because the server may be running on the same cores.
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
            task_id = progress.add_task(options.workload, total=len(requests))
            results = await generate_load(
                send, requests, load_config, rng, on_done=lambda: progress.advance(task_id)
            )
        busy_after = read_busy_seconds(await backend.scrape(), model)

    reported_options = vars(options) | {
        "base_url": redact(options.base_url),
        "model": model,
        "max_concurrency": load_config.max_concurrency,
        "images": [str(path) for path in options.images],
        "audio": [str(path) for path in options.audio],
    }
    del reported_options["api_key"]
    metrics = calculate_metrics(results)
    metrics |= calculate_stage_metrics(busy_before, busy_after, metrics["duration_s"])
    return {"options": reported_options} | metrics


def _make_requests(options: BenchmarkOptions, rng: random.Random) -> list[Request]:
    """Generates the workload's requests. They cycle through the distinct images or videos."""
    if options.workload == "speech":
        return list(workloads.make_transcription_requests(rng, options.num_prompts, options.audio))

    if options.workload == "embed":
        texts = workloads.make_texts(rng, options.num_prompts, options.input_words)
        starts = range(0, len(texts), options.batch_size)
        return [EmbeddingRequest(tuple(texts[start : start + options.batch_size])) for start in starts]
    if options.workload == "embed-image":
        jpegs = workloads.make_images(rng, options.num_prompts, options.images)
        return [EmbeddingRequest(image=jpeg) for jpeg in jpegs]

    images_per_prompt = options.images_per_prompt if options.workload == "image" else 0
    num_images = options.num_prompts * images_per_prompt
    if options.distinct_images:
        num_images = min(num_images, options.distinct_images)
    images = itertools.cycle(workloads.make_images(rng, num_images, options.images))

    videos = itertools.cycle([b""])
    if options.workload == "video":
        num_videos = min(options.num_prompts, options.distinct_videos or options.num_prompts)
        videos = itertools.cycle(
            [workloads.make_video(rng, options.video_seconds) for _ in range(num_videos)]
        )

    requests: list[Request] = []
    for _ in range(options.num_prompts):
        request = ChatRequest(
            prompt=workloads.make_prompt(rng, options.input_words),
            images=tuple(itertools.islice(images, images_per_prompt)),
            low_detail=options.detail == "low",
            output_len=options.output_len,
            video=next(videos),
            num_frames=options.num_frames,
        )
        requests.append(request)
    return requests


def _make_backend(options: BenchmarkOptions) -> Backend:
    if options.address:
        return GrpcBackend(options.address, options.api_key)
    return OpenAIBackend(options.base_url, options.api_key)


async def _choose_model(backend: Backend, options: BenchmarkOptions) -> str:
    """Returns the model to benchmark: `--model`, or else the only one that the server has."""
    server = options.address or options.base_url
    try:
        served_names = await asyncio.wait_for(backend.list_models(), _LIST_MODELS_TIMEOUT_SECONDS)
    except (BenchmarkError, TimeoutError) as error:
        raise BenchmarkError(f"cannot list the models at {server}: {str(error) or 'no answer'}") from None

    # A REST server checks the name in each request. A gRPC port takes no name, so it is checked here.
    is_rest = not options.address
    if options.model in served_names or (options.model and is_rest):
        return options.model
    if not served_names:
        raise BenchmarkError(f"{server} lists no model; it may still be starting")
    # The names that a gRPC port lists are aliases of one model.
    is_ambiguous = is_rest and len(served_names) > 1
    if options.model or is_ambiguous:
        raise BenchmarkError(f"{server} serves {', '.join(served_names)}; choose with --model")
    return served_names[0]
