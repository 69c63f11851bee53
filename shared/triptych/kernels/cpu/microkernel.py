"""The GEMM microkernel: up to MR rows of float32 times one [k, NR] panel, accumulated in registers.

There is one microkernel for each type of panel. In a bfloat16 panel, each 32 bits pair a column (low half)
with the column LANES further on (high half), so that a shift and a mask upcast both exactly.
"""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils

from triptych.kernels.cpu.jit import (
    I32,
    I64,
    BytePtr,
    FloatPtr,
    emit_call,
    emit_opaque,
    emit_prefetch,
    emit_switch,
    kernel,
    llvm_intrinsic,
)
from triptych.kernels.cpu.target import (
    CACHE_LINE_BYTES,
    CAN_UPCAST_FLOAT16,
    LANES,
    MR,
    MULTIPLIES_BFLOAT16,
    NR,
    NR_VECTORS,
)
from triptych.kernels.cpu.vectors import (
    F16_VECTOR,
    F32_VECTOR,
    I32_VECTOR,
    VECTOR_BYTES,
    emit_fma,
    emit_load,
    emit_loads,
    emit_splat,
    emit_store,
    f32_constant,
    i32_constant,
)

# When there is little to prefetch, the loop over k is unrolled, which leaves more issue slots for FMAs.
_UNROLL = 4
_PREFETCHES_WHEN_UNROLLED = 2
_MAX_UNROLLED_PREFETCH_STRIDE = _PREFETCHES_WHEN_UNROLLED * CACHE_LINE_BYTES // _UNROLL

RowLoader = Callable[[Any, Any], list[Any]]
"""A function (builder, pointer) that emits the load of one row of a panel as NR_VECTORS float32 vectors."""


def _emit_float32_row(builder: Any, row: Any) -> list[Any]:
    return emit_loads(builder, row, F32_VECTOR, count=NR_VECTORS, stride_bytes=VECTOR_BYTES)


def emit_float16_row(builder: Any, row: Any) -> list[Any]:
    vectors = emit_loads(builder, row, F16_VECTOR, count=NR_VECTORS, stride_bytes=VECTOR_BYTES // 2)
    return [builder.fpext(vector, F32_VECTOR) for vector in vectors]


def emit_bfloat16_row(builder: Any, row: Any) -> list[Any]:
    # For a mask that it knows, LLVM would blend words, which on Zen takes a multiplication's issue slot.
    with builder.goto_entry_block():
        high_half = emit_splat(builder, emit_opaque(builder, I32(-1 << 16)))
    vectors = []
    for pairs in emit_loads(builder, row, I32_VECTOR, count=NR_VECTORS // 2, stride_bytes=VECTOR_BYTES):
        low = builder.shl(pairs, i32_constant(16))
        high = builder.and_(pairs, high_half)
        vectors.append(builder.bitcast(low, F32_VECTOR))
        vectors.append(builder.bitcast(high, F32_VECTOR))
    return vectors


def _emit_bfloat16_row_pair(builder: Any, rows: Any) -> list[Any]:
    """Emits the load of two rows of a bfloat16 panel, with each column's two values in one lane."""
    vectors = emit_loads(builder, rows, I32_VECTOR, count=NR_VECTORS, stride_bytes=VECTOR_BYTES)
    pairs = []
    for first, second in zip(vectors[: NR_VECTORS // 2], vectors[NR_VECTORS // 2 :], strict=True):
        low = builder.or_(builder.and_(first, i32_constant(0xFFFF)), builder.shl(second, i32_constant(16)))
        high = builder.or_(
            builder.lshr(first, i32_constant(16)), builder.and_(second, i32_constant(-1 << 16))
        )
        pairs += [low, high]
    return pairs


def _emit_bfloat16_dot(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emits `c` plus each lane's two products of bfloat16 values."""
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * LANES}"
    return emit_call(builder, name, F32_VECTOR, c, builder.bitcast(a, I32_VECTOR), b)


def emit_switch_on_rows(builder: Any, m: Any, max_rows: int, emit_tile: Callable[[int], None]) -> None:
    """Emits a tile's code once for each value of `m`, so that its number of accumulators is a constant."""
    emit_switch(builder, m, range(1, max_rows + 1), emit_tile)


def _make_microkernel(emit_panel_row: RowLoader, element_size: int, emit_multiply_add: Any = emit_fma) -> Any:
    """Builds the microkernel for panels whose values take `element_size` bytes each."""
    panel_row_bytes = NR * element_size

    @llvm_intrinsic
    def emit(
        builder: Any,
        m: int,
        k: int,
        a: FloatPtr,
        a_stride: int,
        panel: BytePtr,
        c: FloatPtr,
        c_stride: int,
        accumulate: bool,
        prefetch_ptr: BytePtr,
        prefetch_stride: int,
    ) -> None:
        def row_pointer(matrix: Any, stride: Any, row: Any) -> Any:
            return builder.gep(matrix, [builder.mul(stride, row)])

        def emit_tile(num_rows: int) -> None:
            a_rows = [row_pointer(a, a_stride, I64(row)) for row in range(num_rows)]
            c_pointers = []
            for row in range(num_rows):
                c_row = row_pointer(c, c_stride, I64(row))
                c_pointers += [builder.gep(c_row, [I64(column)]) for column in range(0, NR, LANES)]
            # LLVM promotes these stack slots to registers.
            accumulators = [cgutils.alloca_once_value(builder, f32_constant(0.0)) for _ in c_pointers]
            with builder.if_then(accumulate):
                for accumulator, pointer in zip(accumulators, c_pointers, strict=True):
                    builder.store(emit_load(builder, pointer), accumulator)

            def emit_rank1_update(k_index: Any) -> None:
                b_vectors = emit_panel_row(builder, row_pointer(panel, I64(panel_row_bytes), k_index))
                for row, a_row in enumerate(a_rows):
                    a_value = emit_splat(builder, builder.load(builder.gep(a_row, [k_index])))
                    for column, b_vector in enumerate(b_vectors):
                        accumulator = accumulators[row * NR_VECTORS + column]
                        updated = emit_multiply_add(builder, a_value, b_vector, builder.load(accumulator))
                        builder.store(updated, accumulator)

            def emit_k_loop(start: Any, end: Any, unroll: int, num_prefetches: int) -> None:
                with cgutils.for_range_slice(builder, start, end, I64(unroll)) as (k_index, _):
                    upcoming = row_pointer(prefetch_ptr, prefetch_stride, k_index)
                    for index in range(num_prefetches):
                        emit_prefetch(builder, builder.gep(upcoming, [I64(index * CACHE_LINE_BYTES)]))
                    for index in range(unroll):
                        emit_rank1_update(builder.add(k_index, I64(index)))

            unrolled_end = I64(0)
            if num_rows == MR and element_size == 4:
                can_unroll = builder.icmp_signed("<=", prefetch_stride, I64(_MAX_UNROLLED_PREFETCH_STRIDE))
                unrolled_end = builder.select(can_unroll, builder.and_(k, I64(-_UNROLL)), I64(0))
                emit_k_loop(I64(0), unrolled_end, unroll=_UNROLL, num_prefetches=_PREFETCHES_WHEN_UNROLLED)
            emit_k_loop(unrolled_end, k, unroll=1, num_prefetches=max(panel_row_bytes // CACHE_LINE_BYTES, 1))
            for accumulator, pointer in zip(accumulators, c_pointers, strict=True):
                emit_store(builder, pointer, builder.load(accumulator))

        emit_switch_on_rows(builder, m, MR, emit_tile)

    @kernel
    def microkernel(
        m: int,
        k: int,
        a: FloatPtr,
        a_stride: int,
        panel: BytePtr,
        c: FloatPtr,
        c_stride: int,
        accumulate: bool,
        prefetch_ptr: BytePtr,
        prefetch_stride: int,
    ) -> None:
        """Computes c[:m, :NR] = a[:m, :k] @ panel for m <= MR. With `accumulate`, the sums in `c` continue.

        `a_stride` and `c_stride` count floats. Meanwhile the microkernel prefetches from `prefetch_ptr` on,
        `prefetch_stride` bytes for each of the panel's k rows.
        """
        emit(m, k, a, a_stride, panel, c, c_stride, accumulate, prefetch_ptr, prefetch_stride)

    return microkernel


def _make_upcast(emit_panel_row: RowLoader) -> Any:
    """Builds an intrinsic that converts the first `k` rows of a 16-bit panel to a float32 panel."""

    @llvm_intrinsic
    def upcast(builder: Any, panel: BytePtr, k: int, out: FloatPtr) -> None:
        with cgutils.for_range(builder, k) as loop:
            source = builder.gep(panel, [builder.mul(loop.index, I64(2 * NR))])
            target = builder.gep(out, [builder.mul(loop.index, I64(NR))])
            for index, vector in enumerate(emit_panel_row(builder, source)):
                emit_store(builder, builder.gep(target, [I64(index * LANES)]), vector)

    return upcast


microkernel_float32 = _make_microkernel(_emit_float32_row, element_size=4)
microkernel_bfloat16 = _make_microkernel(emit_bfloat16_row, element_size=2)
upcast_bfloat16 = _make_upcast(emit_bfloat16_row)
microkernel_bfloat16_pairs = microkernel_bfloat16
"""The microkernel for bfloat16 inputs, in which `k` counts pairs. It needs the CPU's instruction."""
if MULTIPLIES_BFLOAT16:
    microkernel_bfloat16_pairs = _make_microkernel(_emit_bfloat16_row_pair, 4, _emit_bfloat16_dot)
if CAN_UPCAST_FLOAT16:
    microkernel_float16 = _make_microkernel(emit_float16_row, element_size=2)
    upcast_float16 = _make_upcast(emit_float16_row)
else:
    # `pack` makes no float16 panels on such a CPU, so these only have to compile.
    microkernel_float16 = microkernel_bfloat16
    upcast_float16 = upcast_bfloat16
