"""A fake GPU for a machine without one. Its tensors are in CPU memory, but it refuses what a GPU would.

It counts waits for the device and copies from unpinned memory, limits the size of allocations, and replays
a CUDA graph as the same operations on the same tensors that were captured.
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
_READS_VALUES = {"item", "tolist", "equal", "__bool__", "__int__", "__float__", "__index__"}
_SHAPE_DEPENDS_ON_VALUES = {"nonzero", "bincount", "unique", "masked_select", "repeat_interleave"}
_SYNCHRONIZING = _READS_VALUES | _SHAPE_DEPENDS_ON_VALUES
_INDEXING = {"__getitem__", "__setitem__"}


class GpuTensor(torch.Tensor):
    """A tensor that counts as being on the fake GPU."""


class PinnedTensor(torch.Tensor):
    """A tensor that counts as being in pinned host memory."""


def _unwrap(value):
    return value.as_subclass(torch.Tensor) if isinstance(value, GpuTensor | PinnedTensor) else value


def _wrap(value):
    return value.as_subclass(GpuTensor) if isinstance(value, torch.Tensor) else value


def _tensors_in(*values):
    leaves, _ = tree_flatten(values)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _all_on_gpu(*values):
    return all(isinstance(tensor, GpuTensor) for tensor in _tensors_in(*values))


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class FakeGpu(TorchFunctionMode):
    """Intercepts every torch call, to track which tensors are on the GPU and to check how they are used."""

    total = 24 * GIB

    def __init__(self):
        super().__init__()
        self.waits = 0
        self.unpinned_copies = 0
        self.replays = 0
        self.largest_tensor = self.total
        """The size in bytes above which an allocation runs out of memory."""
        self.capturing = None
        """The graph that is being captured, as a list of operations."""
        self.compiled = []
        """What each Triton launch returned: with `compile_only`, the compiled kernel."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if name == "__get__":
                is_on_gpu = isinstance(args[0], GpuTensor)
                if is_on_gpu and function.__self__.__name__ == "device":
                    return CUDA
                return self._run(function, args, kwargs, on_gpu=is_on_gpu)
            if name == "pin_memory":
                return _unwrap(args[0]).clone().as_subclass(PinnedTensor)
            if name in ("to", "cpu"):
                return self._move(name, *args, **kwargs)
            if _is_cuda(kwargs.get("device")):
                if name == "tensor":
                    self.unpinned_copies += 1
                return self._run(function, args, kwargs | {"device": "cpu"}, on_gpu=True)
            # torch lets a CPU scalar mix with tensors on any device.
            operands = [
                each for each in _tensors_in(args, kwargs) if each.dim() or isinstance(each, GpuTensor)
            ]
            are_on_gpu = [isinstance(operand, GpuTensor) for operand in operands]
            if not any(are_on_gpu):
                return self._run(function, args, kwargs, on_gpu=False)
            self._check_call(name, args, are_on_gpu)
            return self._run(function, args, kwargs, on_gpu=name != "copy_" or are_on_gpu[0])

    def _check_call(self, name, args, are_on_gpu):
        """Counts the wait or the upload that a call on GPU tensors implies, or fails if it is illegal."""
        assert name != "numpy", "a GPU's tensor has no numpy array"
        indexes_by_mask = name in _INDEXING and any(
            index.dtype == torch.bool for index in _tensors_in(args[1])
        )
        copies_to_host = name == "copy_" and not are_on_gpu[0]
        if name in _SYNCHRONIZING or indexes_by_mask or copies_to_host:
            self.wait()
        elif not all(are_on_gpu):
            only_index_is_on_host = name in _INDEXING and are_on_gpu[0] and _all_on_gpu(args[2:])
            assert name == "copy_" or only_index_is_on_host, f"{name} has tensors on two devices"
            self._count_upload(args[1])

    def _count_upload(self, source):
        assert self.capturing is None, "a graph cannot copy from the host"
        if not isinstance(source, PinnedTensor):
            self.unpinned_copies += 1

    def _move(self, name, tensor, *args, **kwargs):
        """Implements `Tensor.to` and `Tensor.cpu`."""
        arguments = (*args, *kwargs.values())
        devices = [argument for argument in arguments if isinstance(argument, str | torch.device)]
        dtypes = [argument for argument in arguments if isinstance(argument, torch.dtype)]
        from_gpu = isinstance(tensor, GpuTensor)
        if name == "cpu":
            to_gpu = False
        elif devices:
            to_gpu = _is_cuda(devices[0])
        else:
            to_gpu = from_gpu
        if to_gpu and not from_gpu:
            self._count_upload(tensor)
        elif from_gpu and not to_gpu:
            self.wait()
        options = {
            "dtype": dtypes[0] if dtypes else tensor.dtype,
            "copy": to_gpu != from_gpu or kwargs.get("copy", False),
        }
        return self._run(torch.Tensor.to, (tensor,), options, on_gpu=to_gpu)

    def _run(self, function, args, kwargs, on_gpu):
        """Calls a function on plain CPU tensors. With `on_gpu`, it is captured and returns GPU tensors."""
        args, kwargs = tree_map(_unwrap, (args, kwargs))
        result = function(*args, **kwargs)
        if not on_gpu:
            return result
        inputs = {tensor.untyped_storage().data_ptr() for tensor in _tensors_in(args, kwargs)}
        allocated = [each for each in _tensors_in(result) if each.untyped_storage().data_ptr() not in inputs]
        if any(tensor.nbytes > self.largest_tensor for tensor in allocated):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate too much. More follows.")
        if self.capturing is not None:
            self.capturing.append(lambda: _replay_call(function, args, kwargs, result, allocated))
        return tree_map(_wrap, result)

    def wait(self, *_):
        """Counts one synchronization of the host with the device."""
        assert self.capturing is None, "a graph cannot wait for the device"
        self.waits += 1

    def run_kernel(self, kernel, *args, **kwargs):
        """Runs a Triton or flash-attn kernel, all of whose tensors must be on the device."""
        assert _all_on_gpu(args, kwargs), "a kernel was given host memory"
        with torch._C.DisableTorchFunction():
            return self._run(kernel, args, kwargs, on_gpu=True)


def _replay_call(function, args, kwargs, captured_result, allocated):
    """Repeats a captured call, and copies its results into the tensors that it allocated the first time."""
    result = function(*args, **kwargs)
    for captured, new in zip(_tensors_in(captured_result), _tensors_in(result), strict=True):
        if any(captured is tensor for tensor in allocated):
            captured.copy_(new)


def _torch_cuda_fakes(gpu):
    """Returns replacements for the attributes of `torch.cuda`, by name."""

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
        gpu.capturing = graph
        try:
            yield
        finally:
            gpu.capturing = None

    def returning(value):
        return lambda *_: value

    return {
        "CUDAGraph": Graph,
        "graph": capture,
        "synchronize": gpu.wait,
        "Stream": object,
        "stream": contextlib.nullcontext,
        "mem_get_info": lambda: (gpu.total, gpu.total),
        "current_device": returning(0),
        "get_device_name": returning("fake GPU"),
        "memory_reserved": returning(0),
        "max_memory_reserved": returning(0),
        "set_device": returning(None),
        "set_per_process_memory_fraction": returning(None),
        "empty_cache": returning(None),
        "reset_peak_memory_stats": returning(None),
    }


@contextlib.contextmanager
def use_fake_gpu(compile_only=False):
    """Yields an active FakeGpu. Triton kernels run in the interpreter, or with `compile_only` not at all."""
    gpu = FakeGpu()
    kernel_class = JITFunction if compile_only else InterpretedFunction
    original_run = kernel_class.run

    def launch(kernel, *args, **kwargs):
        def run(*args, **kwargs):
            gpu.compiled.append(original_run(kernel, *args, **kwargs | {"warmup": compile_only}))

        # CUDA limits a grid's second and third dimensions.
        assert all(0 < size < 2**16 for size in kwargs["grid"][1:])
        gpu.run_kernel(run, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_class, "run", launch)
        for name, fake in _torch_cuda_fakes(gpu).items():
            patch.setattr(torch.cuda, name, fake)
        with gpu:
            yield gpu


def compiling_for(compute_capability):
    """Like `use_fake_gpu`, but Triton specializes and compiles each launch as it would on such a GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    fake_driver = types.SimpleNamespace(
        get_current_device=lambda: compute_capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", compute_capability, 32),
    )
    driver.set_active(fake_driver)
    return use_fake_gpu(compile_only=True)
