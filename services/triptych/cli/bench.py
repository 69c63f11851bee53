"""`triptych bench`. Flags that vLLM's own load tool has mean the same."""

import json
import math
import secrets
from pathlib import Path
from typing import Any

import click

from triptych.cli.connection import FILE
from triptych.cli.flags import DEFAULTS, VARIABLE_PREFIX

_BASE_URL = f"http://{DEFAULTS.host}:{DEFAULTS.port}"
_COUNT = click.IntRange(1, 100_000)
_POSITIVE = click.FloatRange(0, 10**6, min_open=True)


@click.command(context_settings={"show_default": True})
@click.argument("workload", type=click.Choice(["text", "image", "speech"]))
@click.option("--base-url", default=_BASE_URL, help="Any OpenAI-compatible server.")
@click.option("--address", metavar="HOST:PORT", help="Use a model's gRPC port instead.")
@click.option("--api-key", envvar=f"{VARIABLE_PREFIX}API_KEY", help="The server's key.")
@click.option("--model", help="Needed where the server lists several.")
@click.option("--num-prompts", type=_COUNT, default=16, help="Requests to send.")
@click.option("--max-concurrency", type=_COUNT, help="Clients at once.  [default: 1; with a rate, no limit]")
@click.option("--request-rate", type=_POSITIVE, help="Requests a second, arriving at random.")
@click.option("--input-words", type=_COUNT, default=32, help="Random words in each prompt.")
@click.option("--output-len", type=_COUNT, default=64, help="Tokens in each answer.")
@click.option("--image", "images", type=FILE, multiple=True, help="Vary this picture, not a made-up one.")
@click.option("--images-per-prompt", type=click.IntRange(1, 1000), default=1)
@click.option("--distinct-images", type=_COUNT, help="Reuse this many pictures.  [default: all are new]")
@click.option("--detail", type=click.Choice(["auto", "low"]), default="auto")
@click.option("--audio", type=FILE, multiple=True, help="A recording to vary; the speech workload needs one.")
@click.option("--language", help="The recordings' language.  [default: detected]")
@click.option(
    "--seed", type=int, help="Repeats a run's requests, which caches may then answer.  [default: random]"
)
@click.option("--timeout", type=_POSITIVE, default=600.0, help="Seconds after which a request has failed.")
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

    from triptych.bench.report import as_tables
    from triptych.bench.run import Options, run_benchmark
    from triptych.bench.targets import Failure

    _check(options, json_file)
    try:
        summary = uvloop.run(
            run_benchmark(Options(seed=secrets.randbits(31) if seed is None else seed, **options))
        )
    except Failure as failure:
        raise click.ClickException(str(failure)) from None
    if json_file != "-":
        Console().print(as_tables(summary))
    if json_file:
        with click.open_file(json_file, "w") as file:
            print(json.dumps(summary, indent=2), file=file)
    if summary["failed"]:
        causes = "".join(f"\n  {count} x {cause}" for cause, count in list(summary["errors"].items())[:5])
        raise click.ClickException(f"{summary['failed']} of {options['num_prompts']} failed:{causes}")


def _check(options: dict[str, Any], json_file: str | None) -> None:
    workload, address = options["workload"], options["address"]
    pictures = options["images"] or options["distinct_images"] or options["images_per_prompt"] > 1
    problems = {
        "the speech workload needs --audio FILE": workload == "speech" and not options["audio"],
        "only the speech workload takes --audio": workload != "speech" and options["audio"],
        "only the image workload takes pictures": workload != "image" and pictures,
        "give --base-url or --address, not both": address and options["base_url"] != _BASE_URL,
        "--address must be HOST:PORT": address and ":" not in address,
        "--base-url must start with http:// or https://": not options["base_url"].startswith(
            ("http://", "https://")
        ),
        "--request-rate and --timeout must be numbers": math.isnan(
            (options["request_rate"] or 0) + options["timeout"]
        ),
        "the folder of --json does not exist": json_file and not Path(json_file).parent.is_dir(),
    }
    for problem, present in problems.items():
        if present:
            raise click.UsageError(problem)
