"""Finds a command's inputs: the media files in folders, and the lines of a text file."""

import io
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Literal

import click

from triptych.core.sizes import GIB, format_size

MediaKind = Literal["image", "video", "audio", "file"]

_SUFFIXES: dict[MediaKind, str] = {
    "image": "avif bmp gif heic heif ico jfif jp2 jpe jpeg jpg png pbm pgm pnm ppm psd tga tif tiff webp",
    "video": "3gp asf avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv ts vob webm wmv",
    "audio": "aac ac3 aif aifc aiff amr au caf flac m4a m4b mka mp2 mp3 oga ogg opus wav weba wma",
    "file": "pdf",
}
_KINDS = {f".{suffix}": kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_MAX_LINE_LENGTH = 1 * GIB
"""Room for the largest recording in base64."""
_MAX_NAMES_SHOWN = 3


def media_kind(path: Path) -> MediaKind | None:
    """Returns the kind of media that a file's name says it holds."""
    return _KINDS.get(path.suffix.lower())


def find_files(paths: Sequence[Path], kinds: Collection[MediaKind]) -> dict[Path, Path]:
    """Returns the named files, and those of these kinds under the named folders, but for hidden ones.

    Each maps to its path below its folder, or to its name. A note on stderr names what was left out.
    """
    found: dict[Path, Path] = {}
    left_out = []
    for path in paths:
        if not path.is_dir():
            found[path] = Path(path.name)
            continue
        for file in _walk(path):
            if media_kind(file) in kinds:
                found[file] = file.relative_to(path)
            else:
                left_out.append(file)
    if left_out:
        names = ", ".join(map(printable, left_out[:_MAX_NAMES_SHOWN]))
        click.echo(
            f"note: left out, for their type or as links to folders: {names} ({len(left_out)} in all)",
            err=True,
        )
    if paths and not found:
        raise click.ClickException(f"{printable(paths[0])} has no file that this command and model take")
    return found


def _walk(folder: Path) -> Iterator[Path]:
    """Yields a folder's files in order. Links to folders are not followed, since they may form a loop."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise click.ClickException(f"cannot list {printable(folder)}: {error.strerror}") from None
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from _walk(entry)
        else:
            yield entry


def printable(text: Path | str) -> str:
    """Returns a name or an answer on one line, with its control characters escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


class TextLines(ExitStack):
    """The lines of a file or a pipe in UTF-8, UTF-16 or UTF-32, which can be read more than once."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self._name = file.name
        if not file.seekable():
            copy = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(file, copy)
            file = copy
        file.seek(0)
        encoding = json.detect_encoding(file.read(4))
        # A byte that is not UTF-8 becomes a lone surrogate, which fails only its own line.
        self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yields each line that is not blank, without its end, and with its number."""
        self._text.seek(0)
        number = 0
        try:
            while line := self._text.readline(_MAX_LINE_LENGTH):
                number += 1
                if len(line) == _MAX_LINE_LENGTH:
                    raise click.ClickException(
                        f"line {number} of {self._name} is over {format_size(_MAX_LINE_LENGTH)}"
                    )
                # Files that were joined keep the byte order mark of each.
                line = line.removeprefix("\ufeff").removesuffix("\n")
                if line.strip():
                    yield number, line
        except UnicodeError as error:
            raise click.ClickException(f"{self._name} is damaged after line {number}: {error}") from None


def check_line(line: str) -> None:
    """Raises ValueError if a line of `TextLines` had bytes that are not UTF-8."""
    try:
        line.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"column {error.start + 1} is not UTF-8; save the file as UTF-8") from None
