"""The flags of `triptych bench`. A flag that `vllm bench serve` also has means the same here."""

import json
import math
import secrets
from pathlib import Path
from typing import Any

import click

from triptych.cli.connection import EXISTING_FILE, api_key_option
from triptych.cli.flags import DEFAULTS

_DEFAULT_BASE_URL = f"http://{DEFAULTS.host}:{DEFAULTS.port}"
_POSITIVE_INT = click.IntRange(1, 100_000)
_POSITIVE_FLOAT = click.FloatRange(0, 10**6, min_open=True)
_MAX_ERRORS_SHOWN = 5


@click.command(context_settings={"show_default": True})
@click.argument("workload", type=click.Choice(["text", "image", "video", "speech", "embed", "embed-image"]))
@click.option("--base-url", default=_DEFAULT_BASE_URL, help="Any OpenAI-compatible server.")
@click.option("--address", metavar="HOST:PORT", help="Use a model's gRPC port instead.")
@api_key_option
@click.option("--model", help="Needed where the server lists several.")
@click.option("--num-prompts", type=_POSITIVE_INT, default=16, help="Requests to send, or texts to embed.")
@click.option(
    "--batch-size", type=_POSITIVE_INT, default=1, help="Texts in each request of the embed workload."
)
@click.option(
    "--max-concurrency", type=_POSITIVE_INT, help="Clients at once.  [default: 1; with a rate, no limit]"
)
@click.option("--request-rate", type=_POSITIVE_FLOAT, help="Requests a second, arriving at random.")
@click.option(
    "--input-words",
    type=_POSITIVE_INT,
    default=32,
    help="Random words in each prompt; for embed, their median.",
)
@click.option("--output-len", type=_POSITIVE_INT, default=64, help="Tokens in each answer.")
@click.option(
    "--image", "images", type=EXISTING_FILE, multiple=True, help="Vary this picture, not a made-up one."
)
@click.option("--images-per-prompt", type=click.IntRange(1, 1000), default=1)
@click.option(
    "--distinct-images", type=_POSITIVE_INT, help="Reuse this many pictures.  [default: all are new]"
)
@click.option("--detail", type=click.Choice(["auto", "low"]), default="auto")
@click.option(
    "--video-seconds", type=click.IntRange(1, 3600), default=10, help="The length of each made-up video."
)
@click.option("--distinct-videos", type=_POSITIVE_INT, help="Reuse this many videos.  [default: all are new]")
@click.option("--num-frames", type=_POSITIVE_INT, help="Frames of each video.  [default: the server's]")
@click.option(
    "--audio", type=EXISTING_FILE, multiple=True, help="A recording to vary; the speech workload needs one."
)
@click.option("--language", help="The recordings' language.  [default: detected]")
@click.option(
    "--seed", type=int, help="Repeats a run's requests, which caches may then answer.  [default: random]"
)
@click.option(
    "--timeout", type=_POSITIVE_FLOAT, default=600.0, help="Seconds after which a request has failed."
)
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True),
    help="Write JSON here too; - prints it alone.",
)
def bench(json_file: str | None, seed: int | None, **options: Any) -> None:
    """Load a running server, and report its throughput and latencies."""
    import uvloop
    from rich.console import Console

    from triptych.bench.backends import BenchmarkError
    from triptych.bench.benchmark import BenchmarkOptions, run_benchmark
    from triptych.bench.metrics import format_tables

    _check_options(options, json_file)
    if seed is None:
        seed = secrets.randbits(31)
    try:
        metrics = uvloop.run(run_benchmark(BenchmarkOptions(seed=seed, **options)))
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from None

    if json_file != "-":
        Console().print(format_tables(metrics))
    if json_file:
        with click.open_file(json_file, "w") as file:
            print(json.dumps(metrics, indent=2), file=file)
    if metrics["failed"]:
        errors = list(metrics["errors"].items())[:_MAX_ERRORS_SHOWN]
        details = "".join(f"\n  {count} x {message}" for message, count in errors)
        num_requests = metrics["failed"] + metrics["completed"]
        raise click.ClickException(f"{metrics['failed']} of {num_requests} failed:{details}")


def _check_options(options: dict[str, Any], json_file: str | None) -> None:
    """Raises a usage error for conflicting options, and for bad values that click's types let through."""
    workload = options["workload"]
    if workload == "speech" and not options["audio"]:
        raise click.UsageError("the speech workload needs --audio FILE")
    if workload != "speech" and options["audio"]:
        raise click.UsageError("only the speech workload takes --audio")
    has_image_options = options["distinct_images"] or options["images_per_prompt"] > 1
    has_image_options = has_image_options or (options["images"] and workload != "embed-image")
    if workload != "embed" and options["batch_size"] > 1:
        raise click.UsageError("only the embed workload takes --batch-size")
    if workload != "image" and has_image_options:
        raise click.UsageError("only the image workload takes pictures")
    if workload != "video" and (options["distinct_videos"] or options["num_frames"]):
        raise click.UsageError("only the video workload takes --distinct-videos and --num-frames")

    address = options["address"]
    base_url = options["base_url"]
    if address and base_url != _DEFAULT_BASE_URL:
        raise click.UsageError("give --base-url or --address, not both")
    if address and ":" not in address:
        raise click.UsageError("--address must be HOST:PORT")
    if not base_url.startswith(("http://", "https://")):
        raise click.UsageError("--base-url must start with http:// or https://")

    if math.isnan(options["request_rate"] or 0) or math.isnan(options["timeout"]):
        raise click.UsageError("--request-rate and --timeout must be numbers")
    if json_file and not Path(json_file).parent.is_dir():
        raise click.UsageError("the folder of --json does not exist")
