"""One benchmark, from its options to its summary."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from triptych.bench import workloads
from triptych.bench.load import Pace, apply_load
from triptych.bench.report import summarise
from triptych.bench.targets import Failure, GrpcTarget, OpenAiTarget, Reply, Target
from triptych.bench.workloads import Question, Request

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Options:
    workload: Literal["text", "image", "speech"]
    base_url: str
    address: str | None
    api_key: str | None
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
    audio: tuple[Path, ...]
    language: str | None
    seed: int
    timeout: float


def make_requests(options: Options, rng: random.Random) -> list[Request]:
    count = options.num_prompts
    if options.workload == "speech":
        return list(workloads.make_recordings(rng, count, options.audio))
    each = options.images_per_prompt if options.workload == "image" else 0
    pictures = workloads.make_pictures(
        rng, min(options.distinct_images or count * each, count * each), options.images
    )
    return [
        Question(
            workloads.make_text(rng, options.input_words),
            tuple(pictures[place % len(pictures)] for place in range(index * each, (index + 1) * each)),
            options.detail == "low",
            options.output_len,
        )
        for index in range(count)
    ]


async def run_benchmark(options: Options) -> dict[str, Any]:
    """Raises `Failure` if it cannot begin."""
    rng = random.Random(options.seed)
    try:
        requests = make_requests(options, rng)
    except (OSError, RuntimeError) as error:
        raise Failure(f"cannot read the media: {error}") from None
    target: Target = (
        GrpcTarget(options.address, options.api_key)
        if options.address
        else OpenAiTarget(options.base_url, options.api_key)
    )
    async with aclosing(target):
        model = await _choose_model(target, options)

        async def send(request: Request) -> Reply:
            if isinstance(request, Question):
                return await target.ask(model, request)
            return await target.transcribe(model, request, options.language)

        pace = Pace(
            options.max_concurrency or (None if options.request_rate else 1),
            options.request_rate,
            options.timeout,
        )
        # Redrawn seldom, since the server may be on the same cores.
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as progress:
            bar = progress.add_task(options.workload, total=len(requests))
            outcomes = await apply_load(send, requests, pace, rng, lambda: progress.advance(bar))
    asked = vars(options) | {"model": model, "max_concurrency": pace.concurrency}
    asked |= {name: list(map(str, getattr(options, name))) for name in ("images", "audio")}
    del asked["api_key"]
    return {"options": asked} | summarise(outcomes)


async def _choose_model(target: Target, options: Options) -> str:
    where = options.address or options.base_url
    try:
        served = await asyncio.wait_for(target.models(), _CONNECT_SECONDS)
    except (Failure, TimeoutError) as error:
        raise Failure(f"cannot list the models at {where}: {str(error) or 'no answer'}") from None
    if options.model in served or (options.model and not options.address):
        return options.model
    if not served:
        raise Failure(f"{where} lists no model; it may still be starting")
    if options.model or (len(served) > 1 and not options.address):
        raise Failure(f"{where} serves {', '.join(served)}; choose with --model")
    return served[0]
