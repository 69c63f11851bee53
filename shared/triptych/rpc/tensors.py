"""Tensors on the wire, in chunks far below any message limit."""

import math
from collections.abc import Iterator

from triptych.core.errors import invalid
from triptych.core.raw_tensor import ITEM_BYTES, RawTensor
from triptych.core.sizes import MIB, format_size
from triptych.internal.v1.tensor_pb2 import TensorChunk

CHUNK_BYTES = 1 * MIB


def to_chunk(tensor: RawTensor) -> TensorChunk:
    """For a small one."""
    return TensorChunk(shape=tensor.shape, dtype=tensor.dtype, data=bytes(tensor.data))


def to_chunks(tensor: RawTensor) -> Iterator[TensorChunk]:
    yield TensorChunk(shape=tensor.shape, dtype=tensor.dtype, data=bytes(tensor.data[:CHUNK_BYTES]))
    for start in range(CHUNK_BYTES, len(tensor.data), CHUNK_BYTES):
        yield TensorChunk(data=bytes(tensor.data[start : start + CHUNK_BYTES]))


class TensorAssembler:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tensor: RawTensor | None = None
        self._filled = 0

    def add(self, chunk: TensorChunk) -> RawTensor | None:
        """Returns the tensor once it is complete."""
        tensor = self._tensor = self._tensor or self._begin(chunk)
        data = chunk.data
        start, self._filled = self._filled, self._filled + len(data)
        if self._filled > len(tensor.data):
            raise invalid("tensor", f"it has more bytes than the shape {list(tensor.shape)} holds")
        tensor.data[start : self._filled] = data
        return tensor if self._filled == len(tensor.data) else None

    def _begin(self, chunk: TensorChunk) -> RawTensor:
        if chunk.dtype not in ITEM_BYTES or not chunk.shape or min(chunk.shape) < 1:
            raise invalid("tensor", f"its first chunk needs a shape and one of {', '.join(ITEM_BYTES)}")
        size = math.prod(chunk.shape) * ITEM_BYTES[chunk.dtype]
        if size > self._max_bytes:
            raise invalid(
                "tensor", f"it has {format_size(size)}, and the limit is {format_size(self._max_bytes)}"
            )
        return RawTensor(tuple(chunk.shape), chunk.dtype, memoryview(bytearray(size)))
