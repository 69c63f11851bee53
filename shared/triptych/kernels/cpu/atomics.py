"""Sequentially consistent words and POSIX sleeping, for threads that run without the GIL."""

from typing import Any

from llvmlite import ir

from triptych.kernels.cpu.jit import I32, Ints, call, native
from triptych.kernels.cpu.target import IS_X86


@native
def read(builder: Any, words: Ints, index: int) -> int:
    return builder.load_atomic(builder.gep(words, [index]), "seq_cst", 8)  # type: ignore[no-any-return]


@native
def write(builder: Any, words: Ints, index: int, value: int) -> None:
    builder.store_atomic(value, builder.gep(words, [index]), "release", 8)


@native
def add(builder: Any, words: Ints, index: int, amount: int) -> int:
    """Returns the value before."""
    return builder.atomic_rmw("add", builder.gep(words, [index]), amount, "seq_cst")  # type: ignore[no-any-return]


@native
def replace(builder: Any, words: Ints, index: int, expected: int, value: int) -> bool:
    outcome = builder.cmpxchg(builder.gep(words, [index]), expected, value, "seq_cst", "seq_cst")
    return builder.extract_value(outcome, 1)  # type: ignore[no-any-return]


@native
def pause(builder: Any) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@native
def lock(builder: Any, mutex: Ints) -> None:
    call(builder, "pthread_mutex_lock", I32, mutex)


@native
def unlock(builder: Any, mutex: Ints) -> None:
    call(builder, "pthread_mutex_unlock", I32, mutex)


@native
def sleep(builder: Any, condition: Ints, mutex: Ints) -> None:
    call(builder, "pthread_cond_wait", I32, condition, mutex)


@native
def wake_all(builder: Any, condition: Ints) -> None:
    call(builder, "pthread_cond_broadcast", I32, condition)
