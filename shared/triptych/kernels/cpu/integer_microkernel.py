"""The microkernel of integer products: a few rows of input records times one integer panel.

A panel is a block for each group of weights: bfloat16 scales [NR], paired as in a bfloat16 panel; zero points
in the same form, if the weight has its own; then unsigned codes as [group_size / 4, NR, 4], since each lane
multiplies four inputs at once. A byte of 4-bit codes pairs a column (low half) with the one LANES further on.

A group's sum is an exact integer, and groups are added in order. So a result does not depend on the tile.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from triptych.kernels.cpu.gemv import GEMV_PANELS, GEMV_PREFETCH_BYTES
from triptych.kernels.cpu.groups import constant_like, emit_shuffle
from triptych.kernels.cpu.jit import (
    I8,
    I32,
    I64,
    BytePtr,
    FloatPtr,
    emit_call,
    emit_compiler_barrier,
    emit_prefetch,
    kernel,
    llvm_intrinsic,
    rolled_loop,
)
from triptych.kernels.cpu.microkernel import emit_bfloat16_row, emit_switch_on_rows
from triptych.kernels.cpu.quantize_inputs import HALF_SUMS, RECORD_FLOATS, SCALE, SUM
from triptych.kernels.cpu.target import (
    CACHE_LINE_BYTES,
    HAS_BYTE_PRODUCTS,
    HAS_ONE_INTEGER_MULTIPLIER,
    HAS_VNNI,
    LANES,
    MR,
    NR,
    NR_VECTORS,
)
from triptych.kernels.cpu.vectors import (
    F32_VECTOR,
    I16_PAIRS,
    I32_VECTOR,
    PMADDWD,
    VECTOR_BYTES,
    emit_fma,
    emit_load,
    emit_loads,
    emit_splat,
    emit_store,
    f32_constant,
    i32_constant,
)
from triptych.kernels.integer_rounding import GROUP_SIZE, INT4_GROUP_SIZE

CODES_PER_LANE = 4
FACTOR_BYTES = 2 * NR
"""The size of a block's scales, and of its zero points."""

_I8_VECTOR = ir.VectorType(I8, 4 * LANES)
_PMADDUBSW = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"


@dataclass(frozen=True)
class PanelLayout:
    """The sizes in one kind of integer panel."""

    num_bits: int
    has_zero_points: bool = False
    """Whether each group has a zero point. Otherwise it is the middle of the codes' range."""

    @property
    def group_size(self) -> int:
        return GROUP_SIZE if self.num_bits == 8 else INT4_GROUP_SIZE

    @property
    def step_bytes(self) -> int:
        """The size of the codes that CODES_PER_LANE inputs are multiplied by."""
        return NR * CODES_PER_LANE * self.num_bits // 8

    @property
    def header_bytes(self) -> int:
        return FACTOR_BYTES * (1 + self.has_zero_points)

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.num_steps * self.step_bytes

    @property
    def num_steps(self) -> int:
        return self.group_size // CODES_PER_LANE

    @property
    def mr(self) -> int:
        """The most rows of a tile whose sums, and the terms on their way there, fit the registers."""
        if HAS_VNNI or LANES == 16:
            return MR
        return 3 if self.num_bits == 8 and HAS_ONE_INTEGER_MULTIPLIER else 5


def _emit_adjacent_sums(builder: Any, vector: Any) -> Any:
    count = vector.type.count
    evens = emit_shuffle(builder, vector, list(range(0, count, 2)))
    odds = emit_shuffle(builder, vector, list(range(1, count, 2)))
    return builder.add(evens, odds)


def _emit_pair_products(builder: Any, weights: Any, inputs: Any) -> Any:
    """Emits the int16 sums of adjacent products of unsigned and signed bytes. They cannot overflow."""
    weights = builder.bitcast(weights, _I8_VECTOR)
    inputs = builder.bitcast(inputs, _I8_VECTOR)
    if HAS_BYTE_PRODUCTS:
        return emit_call(builder, _PMADDUBSW, I16_PAIRS, weights, inputs)
    wide = ir.VectorType(ir.IntType(16), 4 * LANES)
    return _emit_adjacent_sums(builder, builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide)))


def _emit_widen(builder: Any, pairs: Any, factor: int = 1) -> Any:
    """Emits the int32 sums of adjacent int16s, times `factor`."""
    if HAS_BYTE_PRODUCTS:
        return emit_call(builder, PMADDWD, I32_VECTOR, pairs, constant_like(pairs, factor))
    sums = _emit_adjacent_sums(builder, builder.sext(pairs, ir.VectorType(I32, 2 * LANES)))
    return builder.mul(sums, i32_constant(factor))


class _Sums:
    """One vector of a tile: each lane's sum of products of four unsigned weights and four signed inputs."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._total = cgutils.alloca_once_value(builder, i32_constant(0))

    def add(self, weights: Any, inputs: Any) -> None:
        builder = self._builder
        if HAS_VNNI:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
            builder.store(emit_call(builder, name, I32_VECTOR, self.result(), weights, inputs), self._total)
        else:
            self._accumulate(self._total, _emit_widen(builder, _emit_pair_products(builder, weights, inputs)))

    def result(self) -> Any:
        return self._builder.load(self._total)

    def _accumulate(self, slot: Any, terms: Any) -> None:
        self._builder.store(self._builder.add(self._builder.load(slot), terms), slot)


class _NarrowSums(_Sums):
    """Sums that are kept in 16 bits, which those of a group of 4-bit weights cannot overflow."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._total = cgutils.alloca_once_value(builder, I16_PAIRS(None))

    def add(self, weights: Any, inputs: Any) -> None:
        self._accumulate(self._total, _emit_pair_products(self._builder, weights, inputs))

    def result(self) -> Any:
        return _emit_widen(self._builder, self._builder.load(self._total))


class _SplitSums(_NarrowSums):
    """Sums that wrap around in 16 bits, beside those of the terms' high bytes, which tell how often they did.

    That takes more instructions than widening each term does, but half the multiplications.
    """

    def __init__(self, builder: Any) -> None:
        super().__init__(builder)
        self._high_total = cgutils.alloca_once_value(builder, I16_PAIRS(None))

    def add(self, weights: Any, inputs: Any) -> None:
        terms = _emit_pair_products(self._builder, weights, inputs)
        self._accumulate(self._total, terms)
        self._accumulate(self._high_total, self._builder.ashr(terms, constant_like(terms, 8)))

    def result(self) -> Any:
        builder = self._builder
        high = builder.load(self._high_total)
        low = builder.sub(builder.load(self._total), builder.shl(high, constant_like(high, 8)))
        return builder.add(_emit_widen(builder, high, factor=256), _emit_widen(builder, low))


def _choose_sums(layout: PanelLayout, num_rows: int) -> type[_Sums]:
    if HAS_VNNI:
        return _Sums
    if layout.num_bits == 4:
        return _NarrowSums
    return _SplitSums if HAS_ONE_INTEGER_MULTIPLIER and num_rows > 1 else _Sums


def _emit_weights(builder: Any, layout: PanelLayout, codes: Any) -> list[Any]:
    """Emits the load of one step's codes, as NR_VECTORS vectors of bytes."""
    vectors = emit_loads(builder, codes, I32_VECTOR, layout.step_bytes // VECTOR_BYTES, VECTOR_BYTES)
    if layout.num_bits == 8:
        return vectors
    halves = [half for vector in vectors for half in (vector, builder.lshr(vector, i32_constant(4)))]
    return [builder.and_(half, i32_constant(0x0F0F0F0F)) for half in halves]


@dataclass(frozen=True)
class _Block:
    """The place of one block, and of what is prefetched while it is multiplied."""

    start: Any
    prefetch_ptr: Any


def _emit_group_sums(
    builder: Any, layout: PanelLayout, blocks: list[_Block], rows: list[Any], prefetch_stride: Any
) -> list[list[Any]]:
    """Emits each row's int32 sums over blocks that lie side by side. `rows` point at the input codes."""
    make_sums = _choose_sums(layout, len(rows))
    tile = [[make_sums(builder) for _ in range(len(blocks) * NR_VECTORS)] for _ in rows]
    with rolled_loop(builder, layout.num_steps) as step:
        weights = []
        for block in blocks:
            upcoming = builder.gep(block.prefetch_ptr, [builder.mul(step, prefetch_stride)])
            for offset in range(0, layout.step_bytes, CACHE_LINE_BYTES):
                emit_prefetch(builder, builder.gep(upcoming, [I64(offset)]))
            step_offset = builder.add(builder.mul(step, I64(layout.step_bytes)), I64(layout.header_bytes))
            weights += _emit_weights(builder, layout, builder.gep(block.start, [step_offset]))
        for row_codes, row_sums in zip(rows, tile, strict=True):
            four_inputs = builder.bitcast(builder.load(builder.gep(row_codes, [step])), I32)
            inputs = emit_splat(builder, four_inputs)
            for sums, column_weights in zip(row_sums, weights, strict=True):
                sums.add(column_weights, inputs)
    return [[sums.result() for sums in row_sums] for row_sums in tile]


def _emit_scaled_addition(
    builder: Any, layout: PanelLayout, blocks: list[_Block], tile: list[list[Any]], factors: list[Any], c: Any
) -> None:
    """Emits the addition of a tile's integer sums to `c`. `factors` are each row's input scale and sum."""
    scales = []
    zero_points = []
    for block in blocks:
        scales += emit_bfloat16_row(builder, block.start)
        if layout.has_zero_points:
            zero_points += emit_bfloat16_row(builder, builder.gep(block.start, [I64(FACTOR_BYTES)]))
        else:
            zero_points += [f32_constant(1 << layout.num_bits - 1)] * NR_VECTORS
    for row, (row_sums, pointers) in enumerate(zip(tile, factors, strict=True)):
        input_scale, input_sum = (emit_splat(builder, builder.load(pointer)) for pointer in pointers)
        for column, sums in enumerate(row_sums):
            correction = builder.fneg(builder.fmul(input_sum, zero_points[column]))
            unscaled = emit_fma(builder, builder.sitofp(sums, F32_VECTOR), input_scale, correction)
            target = builder.gep(c, [I64(row * NR + column * LANES)])
            total = emit_fma(builder, unscaled, scales[column], emit_load(builder, target))
            emit_store(builder, target, total)
    # Otherwise LLVM would keep `c` in registers, of which there are too few.
    emit_compiler_barrier(builder)


def _emit_product(
    builder: Any,
    layout: PanelLayout,
    num_records: Any,
    a_rows: list[Any],
    panels: list[_Block],
    c: Any,
    prefetch_stride: Any,
) -> None:
    """Emits c = a @ panels, for several rows or several panels. Each panel is given by its first block."""
    for index in range(0, len(a_rows) * len(panels) * NR, LANES):
        emit_store(builder, builder.gep(c, [I64(index)]), f32_constant(0.0))
    blocks_per_record = GROUP_SIZE // layout.group_size
    with cgutils.for_range(builder, builder.mul(num_records, I64(blocks_per_record))) as loop:
        block_offset = builder.mul(loop.index, I64(layout.block_bytes))
        prefetch_offset = builder.mul(builder.mul(loop.index, I64(layout.num_steps)), prefetch_stride)
        blocks = [
            _Block(builder.gep(each.start, [block_offset]), builder.gep(each.prefetch_ptr, [prefetch_offset]))
            for each in panels
        ]
        record_offset = builder.mul(builder.udiv(loop.index, I64(blocks_per_record)), I64(RECORD_FLOATS))
        records = [builder.gep(row, [record_offset]) for row in a_rows]
        half = builder.urem(loop.index, I64(blocks_per_record))
        rows = [builder.gep(record, [builder.mul(half, I64(layout.num_steps))]) for record in records]
        tile = _emit_group_sums(builder, layout, blocks, rows, prefetch_stride)

        sum_index = I64(SUM) if blocks_per_record == 1 else builder.add(half, I64(HALF_SUMS))
        factors = [[builder.gep(record, [index]) for index in (I64(SCALE), sum_index)] for record in records]
        _emit_scaled_addition(builder, layout, blocks, tile, factors, c)


def _make_microkernel(layout: PanelLayout) -> Any:
    @llvm_intrinsic
    def emit(
        builder: Any,
        m: int,
        num_records: int,
        a: FloatPtr,
        a_stride: int,
        panel: BytePtr,
        c: FloatPtr,
        prefetch_ptr: BytePtr,
        prefetch_stride: int,
    ) -> None:
        def emit_tile(num_rows: int) -> None:
            a_rows = [builder.gep(a, [builder.mul(a_stride, I64(row))]) for row in range(num_rows)]
            panels = [_Block(panel, prefetch_ptr)]
            _emit_product(builder, layout, num_records, a_rows, panels, c, prefetch_stride)

        emit_switch_on_rows(builder, m, layout.mr, emit_tile)

    @kernel
    def microkernel(
        m: int,
        num_records: int,
        a: FloatPtr,
        a_stride: int,
        panel: BytePtr,
        c: FloatPtr,
        prefetch_ptr: BytePtr,
        prefetch_stride: int,
    ) -> None:
        """Computes c[:m, :NR] = a[:m] @ panel for m <= `layout.mr`. `a_stride` counts floats.

        Meanwhile it prefetches from `prefetch_ptr` on, `prefetch_stride` bytes for each step of a block.
        """
        emit(m, num_records, a, a_stride, panel, c, prefetch_ptr, prefetch_stride)

    return microkernel


def _make_gemv(layout: PanelLayout) -> Any:
    @llvm_intrinsic
    def gemv(
        builder: Any, num_records: int, a: FloatPtr, panels: BytePtr, panel_bytes: int, c: FloatPtr
    ) -> None:
        """Writes one row times each of GEMV_PANELS consecutive panels to `c`."""
        starts = [builder.gep(panels, [builder.mul(panel_bytes, I64(index))]) for index in range(GEMV_PANELS)]
        blocks = [_Block(start, builder.gep(start, [I64(GEMV_PREFETCH_BYTES)])) for start in starts]
        _emit_product(
            builder, layout, num_records, [a], blocks, c, I64(layout.block_bytes // layout.num_steps)
        )

    return gemv


_LAYOUTS = (PanelLayout(8), PanelLayout(4), PanelLayout(4, has_zero_points=True))
INT8_MR = PanelLayout(8).mr
INT4_MR = PanelLayout(4).mr
microkernel_int8, microkernel_int4, microkernel_int4_with_zero_points = map(_make_microkernel, _LAYOUTS)
gemv_int8, gemv_int4, gemv_int4_with_zero_points = map(_make_gemv, _LAYOUTS)
