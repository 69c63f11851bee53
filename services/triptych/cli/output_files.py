"""Checks and writes the file that a command's `--output` names."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from triptych.cli.terminal import STDIN


def is_json_path(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".json"


def to_json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


def check_output_path(output: Path, inputs: Iterable[Path]) -> None:
    """Rejects an output path that lies in a missing folder or would overwrite an input."""
    is_input = output.exists() and any(output.samefile(path) for path in inputs if path != STDIN)
    if is_input or not output.parent.is_dir():
        raise click.BadParameter("it must be another file, in a folder that exists", param_hint="--output")


def write_output(output: Path, text: str) -> None:
    try:
        output.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise click.ClickException(f"cannot write {output}: {error.strerror}") from None
