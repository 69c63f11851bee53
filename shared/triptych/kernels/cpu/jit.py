"""Numba, set up for kernels: typed decorators, raw pointers, operand structs and the compilation cache.

Throughout the package, a function that takes a `builder` runs at compile time and emits LLVM IR.
"""

import collections
import contextlib
import fcntl
import hashlib
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_type_hints

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from triptych.kernels.cpu.target import CPU_NAME, FEATURES

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
Operands = TypeVar("Operands")

# These are integer addresses in Python, and typed pointers inside kernels.
FloatPtr = Annotated[Any, types.CPointer(types.float32)]
IntPtr = Annotated[Any, types.CPointer(types.int64)]
BytePtr = Annotated[Any, types.CPointer(types.uint8)]

I8 = ir.IntType(8)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()

_SCALAR_TYPES = {int: types.int64, float: types.float32, bool: types.boolean, None: types.void}
_SOURCES_OF_CONSTANTS = ("integer_rounding.py", "interface.py", "quantization.py")
"""The files outside this package whose constants are compiled into the kernels."""
_NUM_DEFINITIONS: collections.Counter[str] = collections.Counter()
_NUMBA_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _numba_type(annotation: Any) -> Any:
    if hasattr(annotation, "__metadata__"):
        return annotation.__metadata__[0]
    return _SCALAR_TYPES[annotation]


def _numba_signature(function: Callable[..., Any], skip: int = 0) -> Any:
    """Builds a Numba signature from a function's annotations, leaving out its first `skip` parameters."""
    declared = inspect.signature(function)
    parameters = list(declared.parameters.values())[skip:]
    parameter_types = [_numba_type(parameter.annotation) for parameter in parameters]
    return_type = _numba_type(declared.return_annotation)
    return return_type(*parameter_types)


def kernel(function: Function) -> Function:
    """Marks a function that only compiled code calls. Numba compiles it along with its first caller."""
    # Numba tells a factory's kernels apart by a counter, which is not unique across cached code.
    name = f"{function.__module__}.{function.__qualname__}"
    _NUM_DEFINITIONS[name] += 1
    function.__qualname__ += f"_{_NUM_DEFINITIONS[name]}"
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_NUMBA_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Marks a function like `kernel` does, and has it inlined into every caller."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_NUMBA_OPTIONS)(function))


def entry_point(function: Function) -> Function:
    """Compiles a function that Python calls, with all that it uses, or loads it from the cache."""
    return cast(Function, _compile_cached(numba.njit, function))


def standalone(function: Function) -> Function:
    """Compiles a large kernel by itself, or loads it from the cache. Other kernels call it by its symbol.

    Numba would otherwise optimize it again along with each caller, and with each caller's caller.
    """
    compiled = _compile_cached(numba.cfunc, function)
    symbol = f"{function.__module__}.{function.__name__}"
    binding.add_symbol(symbol, compiled.address)
    signature = _numba_signature(function)

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return emit_call(builder, symbol, context.get_value_type(signature.return_type), *args)

    def typer(*_args: Any, **_kwargs: Any) -> Any:
        return signature, codegen

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(function).parameters.values()
    typer.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    typer.__name__ = function.__name__
    # The machine code lasts as long as this reference.
    typer.compiled = compiled  # type: ignore[attr-defined]
    return cast(Function, intrinsic(typer))


def _compile_cached(decorator: Any, function: Callable[..., Any]) -> Any:
    """Applies `numba.njit` or `numba.cfunc` with the function's annotated types and the package's cache."""
    signature = _numba_signature(function)
    cache_dir = _cache_dir()
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        lock_file = (cache_dir / "lock").open("w")
    except OSError as error:
        logger.warning("compiling the CPU kernels, as at every start while they cannot be cached: %s", error)
        return decorator(signature, **_NUMBA_OPTIONS)(function)
    with lock_file:
        # Of the stages that start together, one compiles and the others load its result.
        with contextlib.suppress(OSError):
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not any(cache_dir.glob("*/*.nbc")):
            logger.info("compiling the CPU kernels, once for this kind of processor")
        previous_cache_dir = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(cache_dir)
        try:
            return decorator(signature, cache=True, **_NUMBA_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = previous_cache_dir


def _cache_dir() -> Path:
    """Returns the folder for compiled code, which is named after the CPU and a hash of the sources."""
    # Numba notices edits only to the entry point's own file, so the hash covers all the others.
    package = Path(__file__).parent
    sources = [*sorted(package.glob("*.py")), *(package.with_name(name) for name in _SOURCES_OF_CONSTANTS)]
    # Numba also compiles again for another path or version, which an empty folder lets us announce.
    installation = f"{FEATURES} {package} {numba.__version__} {sys.version}"
    digest = hashlib.sha256(os.fsencode(installation) + b"".join(path.read_bytes() for path in sources))
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    return root / "triptych" / "kernels" / f"{CPU_NAME}-{digest.hexdigest()[:16]}"


def llvm_intrinsic(emit: Callable[..., Any]) -> Any:
    """Makes a Numba intrinsic from `emit(builder, *args)`, which emits LLVM IR.

    The annotations of `emit` give the types, and kernels call the result without the `builder`.
    """
    signature = _numba_signature(emit, skip=1)

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        result = emit(builder, *args)
        return context.get_dummy_value() if result is None else result

    def typer(*_: Any) -> Any:
        return signature, codegen

    # Numba matches a call's arguments against the typer's parameters.
    typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
    typer.__name__ = emit.__name__
    return intrinsic(typer)


def emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    """Emits a call to a function of LLVM or of the C library, declaring it if need be."""
    function = builder.module.globals.get(name)
    if function is None:
        function_type = ir.FunctionType(return_type, [arg.type for arg in args])
        function = ir.Function(builder.module, function_type, name)
    return builder.call(function, args)


def emit_prefetch(builder: Any, pointer: Any, locality: int = 2) -> None:
    """Emits a prefetch of a cache line for reading. `locality` runs from 0 (read once) to 3 (keep)."""
    is_write = I32(0)
    is_data = I32(1)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, is_write, I32(locality), is_data)


def emit_compiler_barrier(builder: Any) -> None:
    """Emits no instruction, but stops LLVM from carrying what memory holds past this point."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


def emit_opaque(builder: Any, constant: Any) -> Any:
    """Emits an integer constant whose value LLVM cannot see, and so cannot choose other code by."""
    return builder.asm(ir.FunctionType(constant.type, [constant.type]), "", "=r,0", [constant], False)


@contextlib.contextmanager
def rolled_loop(builder: Any, count: int) -> Iterator[Any]:
    """Emits a loop over range(count) that LLVM does not unroll, which would reorder sums and spill them."""
    entry = builder.block
    body = builder.append_basic_block("rolled")
    done = builder.append_basic_block("rolled.done")
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(I64(0), entry)
    yield index
    next_index = builder.add(index, I64(1))
    index.add_incoming(next_index, builder.block)
    branch = builder.cbranch(builder.icmp_signed("!=", next_index, I64(count)), body, done)
    # A loop's metadata begins with a reference to itself, which llvmlite cannot make directly.
    loop_id = builder.module.add_metadata(["rolled loop"])
    loop_id.operands = (loop_id, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    branch.set_metadata("llvm.loop", loop_id)
    builder.position_at_end(done)


@llvm_intrinsic
def prefetch(builder: Any, pointer: BytePtr) -> None:
    """Starts loading the cache line at `pointer`, which need not be a valid address."""
    emit_prefetch(builder, pointer)


def _type_advance(_context: Any, pointer: Any, count: Any) -> Any:
    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), codegen


advance: Any = intrinsic(_type_advance)
"""advance(pointer, count) is C's `pointer + count`, for a pointer of any type."""


@llvm_intrinsic
def int_ptr(builder: Any, address: int) -> IntPtr:
    return builder.inttoptr(address, I64.as_pointer())


@llvm_intrinsic
def float_ptr(builder: Any, address: int) -> FloatPtr:
    return builder.inttoptr(address, F32.as_pointer())


@llvm_intrinsic
def byte_ptr(builder: Any, address: int) -> BytePtr:
    return builder.inttoptr(address, I8.as_pointer())


@llvm_intrinsic
def as_bytes(builder: Any, pointer: FloatPtr) -> BytePtr:
    return builder.bitcast(pointer, I8.as_pointer())


@llvm_intrinsic
def as_floats(builder: Any, pointer: BytePtr) -> FloatPtr:
    return builder.bitcast(pointer, F32.as_pointer())


@inlined
def ceil_div(numerator: int, denominator: int) -> int:
    """Divides and rounds up. This is `cdiv` for compiled code."""
    return -(-numerator // denominator)


def operands_reader(operands_class: type[Operands]) -> Callable[[IntPtr], Operands]:
    """Makes an intrinsic that reads a NamedTuple of ints and pointers from consecutive int64 words."""
    hints = get_type_hints(operands_class, include_extras=True)
    field_types = [_numba_type(hint) for hint in hints.values()]
    tuple_type = types.NamedTuple(field_types, operands_class)

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        fields = []
        for index, field_type in enumerate(field_types):
            field = builder.load(builder.gep(args[0], [I64(index)]))
            if field_type != types.int64:
                field = builder.inttoptr(field, context.get_value_type(field_type))
            fields.append(field)
        return context.make_tuple(builder, tuple_type, fields)

    def typer(_context: Any, words: Any) -> Any:
        return tuple_type(words), codegen

    return cast(Callable[[IntPtr], Operands], intrinsic(typer))


@llvm_intrinsic
def as_ints(builder: Any, pointer: FloatPtr) -> IntPtr:
    return builder.bitcast(pointer, I64.as_pointer())


@llvm_intrinsic
def address_of(builder: Any, pointer: IntPtr) -> int:
    return builder.ptrtoint(pointer, I64)  # type: ignore[no-any-return]


def emit_switch(builder: Any, value: Any, cases: Any, emit_case: Callable[[int], None]) -> None:
    """Emits a branch for each of the integers `cases`, so that `emit_case` sees `value` as a constant."""
    done = builder.append_basic_block("done")
    switch = builder.switch(value, done)
    for case in cases:
        block = builder.append_basic_block(f"case{case}")
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        emit_case(case)
        builder.branch(done)
    builder.position_at_end(done)
