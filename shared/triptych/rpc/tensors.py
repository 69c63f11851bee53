"""Splits a tensor into `TensorChunk` messages far below gRPC's size limit, and reassembles it."""

import math
from collections.abc import Iterator

from triptych.core.errors import invalid
from triptych.core.raw_tensor import DTYPE_BYTES, RawTensor
from triptych.core.sizes import MIB, format_size
from triptych.internal.v1.tensor_pb2 import TensorChunk

CHUNK_BYTES = 1 * MIB
"""The most bytes of a tensor or a file that go in one gRPC message."""


def to_chunk(tensor: RawTensor) -> TensorChunk:
    """Returns a whole tensor as one message. The tensor must be small enough for gRPC's size limit."""
    return TensorChunk(shape=tensor.shape, dtype=tensor.dtype, data=bytes(tensor.data))


def to_chunks(tensor: RawTensor) -> Iterator[TensorChunk]:
    """Yields a tensor in messages of at most `CHUNK_BYTES`. Only the first has the shape and the dtype."""
    yield TensorChunk(shape=tensor.shape, dtype=tensor.dtype, data=bytes(tensor.data[:CHUNK_BYTES]))
    for start in range(CHUNK_BYTES, len(tensor.data), CHUNK_BYTES):
        yield TensorChunk(data=bytes(tensor.data[start : start + CHUNK_BYTES]))


class TensorAssembler:
    """Reassembles one tensor of at most `max_bytes` from its chunks, which must come in order."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tensor: RawTensor | None = None
        self._num_received_bytes = 0

    def add(self, chunk: TensorChunk) -> RawTensor | None:
        """Copies in the next chunk. Returns the tensor if that completes it, and None otherwise."""
        if self._tensor is None:
            self._tensor = self._allocate(chunk)
        tensor = self._tensor
        # Each access to a bytes field of a message makes a copy.
        data = chunk.data
        start = self._num_received_bytes
        end = start + len(data)
        self._num_received_bytes = end
        if end > len(tensor.data):
            raise invalid("tensor", f"it has more bytes than the shape {list(tensor.shape)} holds")
        tensor.data[start:end] = data
        return tensor if end == len(tensor.data) else None

    def _allocate(self, chunk: TensorChunk) -> RawTensor:
        """Allocates the tensor that a first chunk describes, or raises `InvalidRequest`."""
        if chunk.dtype not in DTYPE_BYTES or not chunk.shape or min(chunk.shape) < 1:
            raise invalid("tensor", f"its first chunk needs a shape and one of {', '.join(DTYPE_BYTES)}")
        num_bytes = math.prod(chunk.shape) * DTYPE_BYTES[chunk.dtype]
        if num_bytes > self._max_bytes:
            raise invalid(
                "tensor", f"it has {format_size(num_bytes)}, and the limit is {format_size(self._max_bytes)}"
            )
        return RawTensor(shape=tuple(chunk.shape), dtype=chunk.dtype, data=memoryview(bytearray(num_bytes)))
