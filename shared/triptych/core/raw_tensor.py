"""Tensors as plain bytes, for code that passes them on without importing torch."""

from dataclasses import dataclass

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
"""Bytes per element, for each dtype that a `RawTensor` may have."""


@dataclass(frozen=True)
class RawTensor:
    """A tensor's shape, dtype name and bytes."""

    shape: tuple[int, ...]
    dtype: str
    """A key of `DTYPE_BYTES`."""
    data: memoryview
    """The elements, in row-major order."""
