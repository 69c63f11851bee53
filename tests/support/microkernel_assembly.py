"""Prints the assembly of the integer and bfloat16 microkernels for NUMBA_CPU_NAME, without running them."""

import numba

from triptych.kernels.cpu.integer_microkernel import gemv_int8, microkernel_int4, microkernel_int8
from triptych.kernels.cpu.jit import byte_ptr, float_ptr
from triptych.kernels.cpu.microkernel import microkernel_bfloat16_pairs


@numba.njit("void(int64, int64, int64, int64)")
def call_all(size, a, b, c):
    x, panel, out = float_ptr(a), byte_ptr(b), float_ptr(c)
    microkernel_int8(size, size, x, size, panel, out, panel, size)
    microkernel_int4(size, size, x, size, panel, out, panel, size)
    gemv_int8(size, x, panel, size, out)
    microkernel_bfloat16_pairs(size, size, x, size, panel, out, size, size > 1, panel, size)


print(call_all.inspect_asm(call_all.signatures[0]))
