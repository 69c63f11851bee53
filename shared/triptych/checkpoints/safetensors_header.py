"""Reads the header of a safetensors file, and checks the file's size against it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from triptych.core.errors import StartupError

SAFE_WEIGHTS_NAME = "model.safetensors"
SAFE_WEIGHTS_INDEX_NAME = "model.safetensors.index.json"
_HEADER_LENGTH_BYTES = 8
"""Size of the integer that starts a safetensors file and gives the length of its JSON header."""


@dataclass(frozen=True)
class StoredTensor:
    """One tensor's entry in a safetensors header."""

    file: Path
    name: str
    """The tensor's name in the file, before `Checkpoint.rename` applies."""
    dtype: str
    """The safetensors name of the dtype, such as "BF16"."""
    shape: tuple[int, ...]
    offset: int
    """Offset of the tensor's data from the start of the file, in bytes."""
    nbytes: int
    """Size of the tensor's data, in bytes."""

    @property
    def numel(self) -> int:
        """The number of elements in the tensor."""
        return math.prod(self.shape)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Reads a safetensors file's header, and raises `StartupError` if the file is missing or damaged."""
    try:
        file_size = path.stat().st_size
        tensors = _parse_header(path, file_size)
    except FileNotFoundError:
        message = f"{path} is missing"
        if path.name == SAFE_WEIGHTS_NAME:
            message += f", and so is {SAFE_WEIGHTS_INDEX_NAME}; weights must be safetensors"
        raise StartupError(message) from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read {path} as safetensors: {error}") from None

    expected_size = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if file_size < expected_size:
        raise StartupError(f"{path} is cut short: it has {file_size:,} of {expected_size:,} bytes")
    if tensors and file_size > expected_size:
        raise StartupError(
            f"{path} is damaged: it has {file_size:,} bytes, where its header says {expected_size:,}"
        )
    return tensors


def _parse_header(path: Path, file_size: int) -> dict[str, StoredTensor]:
    """Parses a header by hand, since the safetensors library gives neither offsets nor the expected size."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        if header_length > file_size:
            raise ValueError("it is cut short, or only a Git LFS pointer")
        header = json.loads(file.read(header_length))
    header.pop("__metadata__", None)
    data_start = _HEADER_LENGTH_BYTES + header_length
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(
            file=path,
            name=name,
            dtype=entry["dtype"],
            shape=tuple(entry["shape"]),
            offset=data_start + start,
            nbytes=end - start,
        )
    return tensors
