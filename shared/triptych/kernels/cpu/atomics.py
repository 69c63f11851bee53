"""Atomic operations on int64 words, and pthread calls, for threads that run without the GIL.

`atomic_store` has release ordering, and the other atomic operations are sequentially consistent.
"""

from typing import Any

from llvmlite import ir

from triptych.kernels.cpu.jit import I32, IntPtr, emit_call, llvm_intrinsic
from triptych.kernels.cpu.target import IS_X86


@llvm_intrinsic
def atomic_load(builder: Any, words: IntPtr, index: int) -> int:
    return builder.load_atomic(builder.gep(words, [index]), "seq_cst", 8)  # type: ignore[no-any-return]


@llvm_intrinsic
def atomic_store(builder: Any, words: IntPtr, index: int, value: int) -> None:
    builder.store_atomic(value, builder.gep(words, [index]), "release", 8)


@llvm_intrinsic
def fetch_add(builder: Any, words: IntPtr, index: int, amount: int) -> int:
    """Adds `amount` to words[index], and returns the previous value."""
    return builder.atomic_rmw("add", builder.gep(words, [index]), amount, "seq_cst")  # type: ignore[no-any-return]


@llvm_intrinsic
def compare_exchange(builder: Any, words: IntPtr, index: int, expected: int, value: int) -> bool:
    """Sets words[index] to `value` if it equals `expected`, and returns whether it did."""
    outcome = builder.cmpxchg(builder.gep(words, [index]), expected, value, "seq_cst", "seq_cst")
    return builder.extract_value(outcome, 1)  # type: ignore[no-any-return]


@llvm_intrinsic
def spin_loop_hint(builder: Any) -> None:
    """Executes x86's PAUSE instruction, and does nothing on other CPUs."""
    if IS_X86:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@llvm_intrinsic
def mutex_lock(builder: Any, mutex: IntPtr) -> None:
    emit_call(builder, "pthread_mutex_lock", I32, mutex)


@llvm_intrinsic
def mutex_unlock(builder: Any, mutex: IntPtr) -> None:
    emit_call(builder, "pthread_mutex_unlock", I32, mutex)


@llvm_intrinsic
def cond_wait(builder: Any, condition: IntPtr, mutex: IntPtr) -> None:
    emit_call(builder, "pthread_cond_wait", I32, condition, mutex)


@llvm_intrinsic
def cond_broadcast(builder: Any, condition: IntPtr) -> None:
    emit_call(builder, "pthread_cond_broadcast", I32, condition)
