"""Lets a run that appends JSON Lines end as one JSON array, from which a later run can go on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from triptych.cli.output_files import is_json_path


@contextmanager
def json_lines_of(output: Path | None) -> Iterator[Path | None]:
    """Yields the file to append to. For a .json, that is a hidden one, which becomes `output` at the end."""
    if output is None or not is_json_path(output):
        yield output
        return
    lines_path = output.with_name(f".{output.name}l")
    partial_path = output.with_name(f".{output.name}.partial")
    try:
        is_unpacked = output.exists() and not lines_path.exists()
        if is_unpacked:
            _unpack(output, partial_path)
            partial_path.replace(lines_path)
        num_bytes = lines_path.stat().st_size if is_unpacked else 0
        try:
            yield lines_path
        except click.ClickException as error:
            if is_unpacked and lines_path.stat().st_size == num_bytes:
                # `output` holds all of it, and is the file that the user knows.
                lines_path.unlink()
                raise click.ClickException(error.message.replace(lines_path.name, output.name)) from None
            raise
        _pack(lines_path, partial_path)
        partial_path.replace(output)
        lines_path.unlink()
    except OSError as error:
        raise click.ClickException(f"cannot write {output}: {error.strerror}") from None


def _pack(lines_path: Path, array_path: Path) -> None:
    with lines_path.open("rb") as lines, array_path.open("wb") as array:
        array.write(b"[")
        for index, line in enumerate(lines):
            array.write((b",\n" if index else b"") + line.rstrip())
        array.write(b"]\n")


def _unpack(array_path: Path, lines_path: Path) -> None:
    """Undoes `_pack`, which keeps each result on the line that it had."""
    with array_path.open("rb") as array, lines_path.open("wb") as lines:
        lines.writelines(line.strip(b"[],\r\n") + b"\n" for line in array)
