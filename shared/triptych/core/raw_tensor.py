"""A tensor as plain bytes, for the code that only carries it."""

from dataclasses import dataclass

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class RawTensor:
    shape: tuple[int, ...]
    dtype: str
    data: memoryview
    """Row-major bytes."""
