"""Capture and replay of forward passes as CUDA graphs."""

from collections.abc import Callable
from weakref import WeakSet

import torch

GRAPH_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class CudaGraph:
    """The GPU work of `launch`, captured on `stream`. Calling the object replays it."""

    def __init__(
        self, launch: Callable[[], None], stream: torch.cuda.Stream, share_memory_with: "CudaGraph | None"
    ) -> None:
        # The graph holds only addresses, so `launch` is kept for the tensors that it refers to.
        self._launch = launch
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # A warm-up run, since compiling kernels and allocating lasting buffers cannot be captured.
            launch()
        pool = share_memory_with._graph.pool() if share_memory_with else None
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            launch()

    def __call__(self) -> None:
        self._graph.replay()


class CudaGraphPool:
    """A set of CUDA graphs that run one at a time, and so can use one memory pool for their temporaries."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._graphs = WeakSet[CudaGraph]()

    def capture(self, launch: Callable[[], None]) -> CudaGraph:
        """Runs `launch` once to warm up, then captures it."""
        any_live_graph = next(iter(self._graphs), None)
        graph = CudaGraph(launch, self._stream, share_memory_with=any_live_graph)
        self._graphs.add(graph)
        return graph
