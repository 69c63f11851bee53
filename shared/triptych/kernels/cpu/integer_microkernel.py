"""The microkernel of integer products: up to INTEGER_MR rows of input records times one integer panel.

A panel is a block for each group of weights: bfloat16 scales [NR], paired as in a bfloat16 panel; zero points
in the same form, if the weight has its own; then unsigned codes as [group_size / 4, NR, 4], since each lane
multiplies four inputs at once. A byte of 4-bit codes pairs a column (low half) with the one LANES further on.

A group's sum is an exact integer, and groups are added in order. So a result does not depend on the tile.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from triptych.kernels.cpu.groups import constant_like, emit_shuffle
from triptych.kernels.cpu.jit import (
    I8,
    I32,
    I64,
    BytePtr,
    FloatPtr,
    emit_call,
    emit_prefetch,
    kernel,
    llvm_intrinsic,
)
from triptych.kernels.cpu.microkernel import emit_bfloat16_row, emit_switch_on_rows
from triptych.kernels.cpu.quantize_inputs import HALF_SUMS, RECORD_FLOATS, SCALE, SUM
from triptych.kernels.cpu.target import (
    CACHE_LINE_BYTES,
    HAS_BYTE_PRODUCTS,
    HAS_VNNI,
    INTEGER_MR,
    LANES,
    NR,
    NR_VECTORS,
)
from triptych.kernels.cpu.vectors import (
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
from triptych.kernels.integer_rounding import GROUP_SIZE, INT4_GROUP_SIZE

CODES_PER_LANE = 4
FACTOR_BYTES = 2 * NR
"""The size of a block's scales, and of its zero points."""

_I8_VECTOR = ir.VectorType(I8, 4 * LANES)
_I16_VECTOR = ir.VectorType(ir.IntType(16), 2 * LANES)
_MADDUBS, _MADD = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}[LANES]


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
        return self.header_bytes + self.group_size // CODES_PER_LANE * self.step_bytes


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
        return emit_call(builder, _MADDUBS, _I16_VECTOR, weights, inputs)
    wide = ir.VectorType(ir.IntType(16), 4 * LANES)
    return _emit_adjacent_sums(builder, builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide)))


def _emit_widen(builder: Any, pairs: Any) -> Any:
    """Emits the int32 sums of adjacent int16s."""
    if HAS_BYTE_PRODUCTS:
        return emit_call(builder, _MADD, I32_VECTOR, pairs, constant_like(pairs, 1))
    return _emit_adjacent_sums(builder, builder.sext(pairs, ir.VectorType(I32, 2 * LANES)))


def _emit_dot(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """Emits `sums` plus each lane's four products of unsigned weights and signed inputs."""
    if sums.type == _I16_VECTOR:
        return builder.add(sums, _emit_pair_products(builder, weights, inputs))
    if HAS_VNNI:
        operands = [builder.bitcast(each, _I8_VECTOR) for each in (weights, inputs)]
        return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", I32_VECTOR, sums, *operands)
    return builder.add(sums, _emit_widen(builder, _emit_pair_products(builder, weights, inputs)))


def _emit_weights(builder: Any, layout: PanelLayout, codes: Any) -> list[Any]:
    """Emits the load of one step's codes, as NR_VECTORS vectors of bytes."""
    vectors = emit_loads(builder, codes, I32_VECTOR, layout.step_bytes // VECTOR_BYTES, VECTOR_BYTES)
    if layout.num_bits == 8:
        return vectors
    halves = [half for vector in vectors for half in (vector, builder.lshr(vector, i32_constant(4)))]
    return [builder.and_(half, i32_constant(0x0F0F0F0F)) for half in halves]


def _emit_group_sums(builder: Any, layout: PanelLayout, codes: Any, rows: list[Any]) -> list[Any]:
    """Emits a tile's int32 sums over one block. `rows` point at each row's input codes, as floats."""
    # Products of 4-bit weights are small enough to be summed in 16 bits over a whole group.
    sum_type = _I16_VECTOR if layout.num_bits == 4 and not HAS_VNNI else I32_VECTOR
    slots = [cgutils.alloca_once_value(builder, sum_type(None)) for _ in range(len(rows) * NR_VECTORS)]
    with cgutils.for_range(builder, I64(layout.group_size // CODES_PER_LANE)) as loop:
        step_codes = builder.gep(codes, [builder.mul(loop.index, I64(layout.step_bytes))])
        weights = _emit_weights(builder, layout, step_codes)
        for row, row_codes in enumerate(rows):
            four_inputs = builder.bitcast(builder.load(builder.gep(row_codes, [loop.index])), I32)
            inputs = emit_splat(builder, four_inputs)
            for column, column_weights in enumerate(weights):
                slot = slots[row * NR_VECTORS + column]
                builder.store(_emit_dot(builder, builder.load(slot), column_weights, inputs), slot)
    sums = [builder.load(slot) for slot in slots]
    return [_emit_widen(builder, each) for each in sums] if sum_type == _I16_VECTOR else sums


def _emit_block(builder: Any, layout: PanelLayout, block: Any, part: int, records: list[Any], c: Any) -> None:
    """Emits the addition to the tile `c` of one block times the `part`-th inputs of each row's record."""
    rows = [builder.gep(record, [I64(part * layout.group_size // CODES_PER_LANE)]) for record in records]
    sums = _emit_group_sums(builder, layout, builder.gep(block, [I64(layout.header_bytes)]), rows)
    scales = emit_bfloat16_row(builder, block)
    if layout.has_zero_points:
        zero_points = emit_bfloat16_row(builder, builder.gep(block, [I64(FACTOR_BYTES)]))
    else:
        zero_points = [f32_constant(1 << layout.num_bits - 1)] * NR_VECTORS
    sum_index = SUM if layout.group_size == GROUP_SIZE else HALF_SUMS + part
    for row, record in enumerate(records):
        input_scale = emit_splat(builder, builder.load(builder.gep(record, [I64(SCALE)])))
        input_sum = emit_splat(builder, builder.load(builder.gep(record, [I64(sum_index)])))
        for column in range(NR_VECTORS):
            correction = builder.fneg(builder.fmul(input_sum, zero_points[column]))
            products = builder.sitofp(sums[row * NR_VECTORS + column], F32_VECTOR)
            unscaled = emit_fma(builder, products, input_scale, correction)
            target = builder.gep(c, [I64(row * NR + column * LANES)])
            emit_store(
                builder, target, emit_fma(builder, unscaled, scales[column], emit_load(builder, target))
            )


def _make_microkernel(layout: PanelLayout) -> Any:
    blocks_per_record = GROUP_SIZE // layout.group_size
    bytes_per_record = blocks_per_record * layout.block_bytes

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
            for index in range(0, num_rows * NR, LANES):
                emit_store(builder, builder.gep(c, [I64(index)]), f32_constant(0.0))
            a_rows = [builder.gep(a, [builder.mul(a_stride, I64(row))]) for row in range(num_rows)]
            with cgutils.for_range(builder, num_records) as loop:
                upcoming = builder.gep(prefetch_ptr, [builder.mul(loop.index, prefetch_stride)])
                with cgutils.for_range_slice(builder, I64(0), prefetch_stride, I64(CACHE_LINE_BYTES)) as line:
                    emit_prefetch(builder, builder.gep(upcoming, [line[0]]))
                blocks = builder.gep(panel, [builder.mul(loop.index, I64(bytes_per_record))])
                records = [builder.gep(row, [builder.mul(loop.index, I64(RECORD_FLOATS))]) for row in a_rows]
                for part in range(blocks_per_record):
                    block = builder.gep(blocks, [I64(part * layout.block_bytes)])
                    _emit_block(builder, layout, block, part, records, c)

        emit_switch_on_rows(builder, m, INTEGER_MR, emit_tile)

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
        """Computes c[:m, :NR] = a[:m] @ panel for m <= INTEGER_MR. `a_stride` counts floats.

        Meanwhile it prefetches from `prefetch_ptr` on, `prefetch_stride` bytes for each of a row's records.
        """
        emit(m, num_records, a, a_stride, panel, c, prefetch_ptr, prefetch_stride)

    return microkernel


microkernel_int8 = _make_microkernel(PanelLayout(8))
microkernel_int4 = _make_microkernel(PanelLayout(4))
microkernel_int4_with_zero_points = _make_microkernel(PanelLayout(4, has_zero_points=True))
