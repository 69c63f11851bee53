"""Opens a request's audio or video file with PyAV, so that it can reach nothing but its own bytes."""

from typing import Any, NoReturn

import av


def open_container(file: Any, formats: str, options: dict[str, str] | None = None) -> Any:
    """Opens a file that is in one of FFmpeg's `formats`, which are separated by commas."""
    return av.open(
        file,
        "r",
        container_options={"format_whitelist": formats, "protocol_whitelist": "none"},
        options=options,
        metadata_errors="ignore",
        io_open=_refuse_to_open,
    )


def _refuse_to_open(*_: Any) -> NoReturn:
    raise PermissionError("a media file may not name another file")
