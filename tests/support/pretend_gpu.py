"""A GPU for a machine that has none. Its tensors are the CPU's, but it refuses what a real one would.

It counts waits for the device and copies that are not from pinned memory, holds allocations to a limit,
and replays a graph's very operations on the very tensors that were captured.
"""

import contextlib
import types

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from triptych.core.sizes import GIB

CUDA = torch.device("cuda", 0)
_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_WAITS |= {"nonzero", "bincount", "unique", "masked_select", "repeat_interleave", "equal"}
_INDEXING = {"__getitem__", "__setitem__"}


class OnGpu(torch.Tensor):
    pass


class Pinned(torch.Tensor):
    pass


def _plain(value):
    return value.as_subclass(torch.Tensor) if isinstance(value, OnGpu | Pinned) else value


def _tensors(*values):
    return [each for each in tree_flatten(values)[0] if isinstance(each, torch.Tensor)]


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class PretendGpu(TorchFunctionMode):
    total, launch = 24 * GIB, None

    def __init__(self):
        super().__init__()
        self.waits = self.unpinned_copies = self.replays = self.launches = 0
        self.largest_tensor, self.recording = self.total, None

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if name == "__get__":
                is_placed = function.__self__.__name__ == "device" and isinstance(args[0], OnGpu)
                return CUDA if is_placed else self._run(function, args, kwargs, isinstance(args[0], OnGpu))
            if name == "pin_memory":
                return _plain(args[0]).clone().as_subclass(Pinned)
            if name in ("to", "cpu"):
                return self._move(name, *args, **kwargs)
            there = [
                isinstance(each, OnGpu)
                for each in _tensors(args, kwargs)
                if each.dim() or isinstance(each, OnGpu)
            ]
            if _is_cuda(kwargs.get("device")):
                self.unpinned_copies += name == "tensor"
                return self._run(function, args, kwargs | {"device": "cpu"}, True)
            if any(there):
                self._check(name, args, there)
            return self._run(function, args, kwargs, any(there) and (name != "copy_" or there[0]))

    def _check(self, name, args, there):
        assert name != "numpy", "a GPU's tensor has no numpy array"
        masks = name in _INDEXING and any(each.dtype == torch.bool for each in _tensors(args[1]))
        if name in _WAITS or masks or (name == "copy_" and not there[0]):
            self.wait()
        elif not all(there):
            may_mix = name == "copy_" or (
                name in _INDEXING and there[0] and all(map(OnGpu.__instancecheck__, _tensors(args[2:])))
            )
            assert may_mix, f"{name} has tensors on two devices"
            self._upload(args[1])

    def _upload(self, source):
        assert self.recording is None, "a graph cannot copy from the host"
        self.unpinned_copies += not isinstance(source, Pinned)

    def _move(self, name, tensor, *args, **kwargs):
        is_there = isinstance(tensor, OnGpu)
        devices = [each for each in (*args, *kwargs.values()) if isinstance(each, str | torch.device)]
        goes_there = name == "to" and (_is_cuda(devices[0]) if devices else is_there)
        dtype = next(
            (each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)), tensor.dtype
        )
        if goes_there != is_there:
            self._upload(tensor) if goes_there else self.wait()
        options = {"dtype": dtype, "copy": goes_there != is_there or kwargs.get("copy", False)}
        return self._run(torch.Tensor.to, (tensor,), options, goes_there)

    def _run(self, function, args, kwargs, is_there):
        args, kwargs = tree_map(_plain, (args, kwargs))
        result = function(*args, **kwargs)
        if not is_there:
            return result
        given = {each.untyped_storage().data_ptr() for each in _tensors(args, kwargs)}
        fresh = [each for each in _tensors(result) if each.untyped_storage().data_ptr() not in given]
        if any(each.nbytes > self.largest_tensor for each in fresh):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate too much. More follows.")
        if self.recording is not None:
            self.recording.append(lambda: _repeat(function, args, kwargs, result, fresh))
        return tree_map(
            lambda each: each.as_subclass(OnGpu) if isinstance(each, torch.Tensor) else each, result
        )

    def wait(self, *_):
        assert self.recording is None, "a graph cannot wait for the device"
        self.waits += 1

    def native(self, run, *args, **kwargs):
        """Runs a kernel, all of whose tensors must be on the device."""
        assert all(isinstance(each, OnGpu) for each in _tensors(args, kwargs)), (
            "a kernel was given host memory"
        )
        self.launches += 1
        with torch._C.DisableTorchFunction():
            return self._run(run, args, kwargs, True)


def _repeat(function, args, kwargs, first_result, fresh):
    for old, new in zip(_tensors(first_result), _tensors(function(*args, **kwargs)), strict=True):
        if any(old is each for each in fresh):
            old.copy_(new)


def _cuda_functions(gpu):
    class Graph(list):
        def pool(self):
            return 0

        def replay(self):
            gpu.replays += 1
            with torch._C.DisableTorchFunction():
                for operation in self:
                    operation()

    @contextlib.contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        gpu.recording = graph
        try:
            yield
        finally:
            gpu.recording = None

    functions = {"CUDAGraph": Graph, "graph": capture, "synchronize": gpu.wait}
    functions |= {
        "Stream": object,
        "stream": contextlib.nullcontext,
        "mem_get_info": lambda: (gpu.total, gpu.total),
    }
    answers = {
        "current_device": 0,
        "get_device_name": "pretend GPU",
        "memory_reserved": 0,
        "max_memory_reserved": 0,
    }
    answers |= dict.fromkeys(
        ("set_device", "set_per_process_memory_fraction", "empty_cache", "reset_peak_memory_stats")
    )
    return functions | {name: lambda *_, answer=answer: answer for name, answer in answers.items()}


@contextlib.contextmanager
def pretending(only_compile=False):
    gpu, kind = PretendGpu(), JITFunction if only_compile else InterpretedFunction
    run, gpu.compiled = kind.run, []

    def launch(kernel, *args, **kwargs):
        def start(*args, **kwargs):
            gpu.compiled.append(run(kernel, *args, **kwargs | {"warmup": only_compile}))

        assert all(0 < size < 2**16 for size in kwargs["grid"][1:])
        gpu.native(start, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "run", launch)
        for name, function in _cuda_functions(gpu).items():
            patch.setattr(torch.cuda, name, function)
        with gpu:
            yield gpu


def compiling_for(capability):
    """Makes Triton specialise and build a launch's kernel just as it would on such a card."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    card = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(card)
    return pretending(only_compile=True)
