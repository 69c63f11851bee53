"""`triptych embed`: has a running server embed texts and pictures, and writes JSON Lines."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import click

from triptych.cli.connection import CONCURRENCY, EXISTING_PATH, connect_async, connection_options
from triptych.core.limits import MAX_INT32


@click.command()
@click.argument("texts", nargs=-1)
@click.option(
    "--image", "images", type=EXISTING_PATH, multiple=True, help="A picture or a folder. May be repeated."
)
@click.option(
    "--input-file", "-i", type=click.File("rb"), help="A file with a text on each line; - is stdin."
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Write to this file, as one array if it is a .json, and go on from what it holds.",
)
@click.option("--dimensions", type=click.IntRange(1, MAX_INT32), help="Keep only this many values of each.")
@click.option(
    "--truncate", is_flag=True, help="Cut a text that is too long for the model, rather than fail it."
)
@click.option("--max-concurrency", type=CONCURRENCY, default=64, show_default=True, help="Requests at once.")
@connection_options
def embed(
    texts: tuple[str, ...],
    images: tuple[Path, ...],
    input_file: IO[bytes] | None,
    output: Path | None,
    dimensions: int | None,
    truncate: bool,
    max_concurrency: int,
    **connection: Any,
) -> None:
    """Have a running server embed TEXTS and pictures, and write a line of JSON for each."""
    import uvloop

    from triptych.cli.bulk.grpc_jobs import file_job, grpc_job
    from triptych.cli.bulk.inputs import TextLines, check_line, find_files
    from triptych.cli.bulk.jobs import Job, Result, job_id
    from triptych.cli.bulk.json_array import json_lines_of
    from triptych.cli.bulk.result_file import ResultFile
    from triptych.client import image

    if not (texts or images or input_file):
        if sys.stdin.isatty():
            raise click.UsageError("give texts, --image or --input-file, or pipe in a text on each line")
        input_file = sys.stdin.buffer
    files = find_files(images, ["image"])
    needed = {"embed", "image"} if images else {"embed"}

    async def run(stack: ExitStack) -> int:
        lines = stack.enter_context(TextLines(input_file)) if input_file else ()
        async with connect_async(needed.issubset, **connection) as (client, capabilities, model_name):
            if not needed <= capabilities:
                raise click.ClickException(f"{model_name} does not embed {'pictures' if images else 'texts'}")
            options = (model_name, dimensions)

            async def embed_one(input: str | Path) -> Result:
                if isinstance(input, str):
                    check_line(input)
                [vector] = await client.embed(
                    image(input) if isinstance(input, Path) else input,
                    dimensions=dimensions,
                    truncate_prompt_tokens=-1 if truncate else None,
                )
                return {"embedding": vector}

            def jobs() -> Iterator[Job]:
                for position, numbered_texts in (("index", enumerate(texts)), ("line", lines)):
                    for number, text in numbered_texts:
                        subject = {position: number, "text": text}
                        call = functools.partial(embed_one, text)
                        yield grpc_job(job_id(subject, options), subject, call, len(text))
                for path in files:
                    yield file_job(path, options, functools.partial(embed_one, path))

            with (
                json_lines_of(output) as lines_path,
                ResultFile(lines_path, (job.id for job in jobs())) as results,
            ):
                return await results.run(jobs(), max_concurrency)

    with ExitStack() as stack:
        if uvloop.run(run(stack)):
            raise SystemExit(1)
