"""Reads piped input, and shows answers and waits on a terminal."""

import json
import os
import re
import select
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from triptych.cli.flags import DEFAULTS
from triptych.core.sizes import format_size

if TYPE_CHECKING:
    from triptych.v1.inference_pb2 import GenerateResponse

STDIN = Path("-")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_stdin() -> bytes:
    """Returns all that is piped in."""
    if sys.stdin.isatty():
        raise click.UsageError("nothing is piped in")
    data = sys.stdin.buffer.read(DEFAULTS.max_audio_bytes + 1)
    if len(data) > DEFAULTS.max_audio_bytes:
        raise click.ClickException(f"over {format_size(DEFAULTS.max_audio_bytes)} is piped in; name a file")
    if not data:
        raise click.UsageError("the piped input is empty")
    return data


def read_stdin_text() -> str:
    """Returns a piped text in UTF-8, UTF-16 or UTF-32, without the white space around it."""
    data = read_stdin()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").strip()
    except UnicodeError:
        raise click.UsageError("the piped input is not UTF-8 text; for a picture, give --image -") from None


def note_unread_pipe() -> None:
    """Says how to use a pipe that is not read. It may be meant for another command, as in a shell's loop."""
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(sys.stdin.fileno()).st_mode)
    except (OSError, AttributeError):
        return
    poll = select.poll()
    poll.register(sys.stdin, select.POLLIN)
    if is_pipe and any(events & select.POLLIN for _, events in poll.poll(0)):
        click.echo("note: the piped input is not read; to ask about it, put - after the question", err=True)


@contextmanager
def waiting(label: str) -> Iterator[None]:
    """Shows a spinner and the time so far on stderr during the block, if that is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), label, TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        progress.add_task(label, total=None)
        yield


def with_spinner(deltas: Iterator["GenerateResponse"], *, has_media: bool) -> Iterator["GenerateResponse"]:
    """Yields an answer's deltas, with a spinner until the first."""
    with waiting("Reading the attachments" if has_media else "Waiting for the model"):
        first = next(deltas)
    yield first
    yield from deltas


def print_answer(deltas: Iterable["GenerateResponse"]) -> Iterator["GenerateResponse"]:
    """Yields the deltas while it prints their text. Reasoning is shown dimmed, on a terminal's stderr."""
    has_text = False
    has_reasoning = False
    for delta in deltas:
        if delta.reasoning and sys.stderr.isatty():
            has_reasoning = True
            click.secho(_as_text(delta.reasoning), dim=True, nl=False, err=True)
        text = delta.text if has_text else delta.text.lstrip()
        if text and has_reasoning and not has_text:
            click.echo(err=True)
        has_text = has_text or bool(text)
        click.echo(_as_text(text) if sys.stdout.isatty() else text, nl=False)
        yield delta
    click.echo()


def _as_text(text: str) -> str:
    """Escapes the characters with which a text could command the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))
