"""Passes as CUDA graphs."""

from collections.abc import Callable
from weakref import WeakSet

import torch

GRAPH_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Graph:
    def __init__(
        self, launch: Callable[[], None], stream: torch.cuda.Stream, sibling: "Graph | None"
    ) -> None:
        # The graph holds only addresses, and `launch` the tensors that are there.
        self._launch, self._graph = launch, torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # Compiling, and making buffers that last, cannot be part of a graph.
            launch()
        pool = sibling._graph.pool() if sibling else None
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            launch()

    def __call__(self) -> None:
        self._graph.replay()


class Graphs:
    """They run one at a time, so they share their scratch memory."""

    def __init__(self) -> None:
        self._stream, self._alive = torch.cuda.Stream(), WeakSet[Graph]()

    def record(self, launch: Callable[[], None]) -> Graph:
        self._alive.add(graph := Graph(launch, self._stream, next(iter(self._alive), None)))
        return graph
