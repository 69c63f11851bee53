"""Numba, set up for kernels: typed decorators, raw pointers, operand records and the code cache."""

import contextlib
import fcntl
import hashlib
import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_type_hints

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from triptych.kernels.cpu.target import CPU_NAME, FEATURES

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
Operands = TypeVar("Operands")

# Addresses in Python, and pointers inside kernels.
Floats = Annotated[Any, types.CPointer(types.float32)]
Ints = Annotated[Any, types.CPointer(types.int64)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]

I32, I64 = ir.IntType(32), ir.IntType(64)
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def numba_type(annotation: Any) -> Any:
    if hasattr(annotation, "__metadata__"):
        return annotation.__metadata__[0]
    return {int: types.int64, float: types.float32, bool: types.boolean, None: types.void}[annotation]


def _signature(function: Callable[..., Any], skip: int = 0) -> Any:
    declared = inspect.signature(function)
    parameters = list(declared.parameters.values())[skip:]
    return numba_type(declared.return_annotation)(*(numba_type(each.annotation) for each in parameters))


def kernel(function: Function) -> Function:
    """Compiles a function that only other kernels call, once one of them needs it."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A kernel for inner loops."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """Compiles a function that Python calls, with all that it uses, or loads it from the cache."""
    folder = _cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        turn = (folder / "lock").open("w")
    except OSError as error:
        logger.warning("compiling the CPU kernels, as at every start while they cannot be cached: %s", error)
        return cast(Function, numba.njit(_signature(function), **_OPTIONS)(function))
    with turn:
        # Of the stages that start together, one compiles and the others load its work.
        with contextlib.suppress(OSError):
            fcntl.flock(turn, fcntl.LOCK_EX)
        if not any(folder.glob("*/*.nbc")):
            logger.info("compiling the CPU kernels, once for this kind of processor")
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            return cast(Function, numba.njit(_signature(function), cache=True, **_OPTIONS)(function))
        finally:
            numba.config.CACHE_DIR = previous


def _cache_folder() -> Path:
    # Numba notices edits only to the entry point's own file, so the folder is named after all of them.
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parent.with_name("interface.py")]
    digest = hashlib.sha256(FEATURES.encode() + b"".join(path.read_bytes() for path in sources))
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    return root / "triptych" / "kernels" / f"{CPU_NAME}-{digest.hexdigest()[:16]}"


def native(emit: Callable[..., Any]) -> Any:
    """Makes a primitive from `emit(builder, *values)`, which writes LLVM IR. Annotations give the types."""
    signature = _signature(emit, skip=1)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit(builder, *values)
        return context.get_dummy_value() if result is None else result

    def typing(*_: Any) -> Any:
        return signature, generate

    # Numba matches a call's arguments against the typing function's parameters.
    typing.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
    typing.__name__ = emit.__name__
    return intrinsic(typing)


def call(builder: Any, name: str, returns: Any, *values: Any) -> Any:
    """Emits a call to one of LLVM's or the C library's functions."""
    declared = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(returns, [value.type for value in values]), name
    )
    return builder.call(declared, values)


def _offset(_: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


at: Any = intrinsic(_offset)
"""at(pointer, count) is the pointer, `count` elements further on."""


@native
def ints_at(builder: Any, address: int) -> Ints:
    return builder.inttoptr(address, I64.as_pointer())


@native
def floats_at(builder: Any, address: int) -> Floats:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@native
def as_bytes(builder: Any, pointer: Floats) -> Bytes:
    return builder.bitcast(pointer, ir.IntType(8).as_pointer())


@native
def as_floats(builder: Any, pointer: Bytes) -> Floats:
    return builder.bitcast(pointer, ir.FloatType().as_pointer())


def reader(operands: type[Operands]) -> Callable[[Ints], Operands]:
    """Makes a primitive that reads a NamedTuple of ints and pointers from consecutive 64-bit words."""
    fields = [numba_type(hint) for hint in get_type_hints(operands, include_extras=True).values()]
    record = types.NamedTuple(fields, operands)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = [builder.load(builder.gep(values[0], [I64(index)])) for index in range(len(fields))]
        members = [
            word if field == types.int64 else builder.inttoptr(word, context.get_value_type(field))
            for word, field in zip(words, fields, strict=True)
        ]
        return context.make_tuple(builder, record, members)

    return cast(Callable[[Ints], Operands], intrinsic(lambda _, words: (record(words), generate)))
