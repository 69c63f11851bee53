"""Reads the files that `triptych ask` and `triptych chat` attach to a message."""

from pathlib import Path
from typing import Any, Literal

import click

from triptych.cli.bulk.inputs import MediaKind, media_kind

detail_option = click.option(
    "--detail", type=click.Choice(["auto", "low"]), default="auto", help="low is the smallest encoding."
)


def attachment_kind(path: Path) -> MediaKind:
    """Returns a file's kind of media. A file whose name tells nothing is most likely a picture."""
    return media_kind(path) or "image"


def read_attachment(
    kind: str,
    file: Path | bytes,
    *,
    detail: Literal["auto", "low"],
    pages: str = "",
    content: Literal["auto", "text", "images"] = "auto",
) -> Any:
    """Returns a file as the proto of its kind. `pages` and `content` concern only documents."""
    from triptych.client import audio, document, image, video

    match kind:
        case "video":
            return video(file)
        case "audio":
            return audio(file)
        case "file":
            return document(file, pages=pages, content=content, detail=detail)
        case _:
            return image(file, detail=detail)
