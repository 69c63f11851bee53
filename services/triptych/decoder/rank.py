"""A decoder's further rank. The first starts it; see `execution.group`."""

import os
import sys
import threading
import time
from multiprocessing.connection import Connection

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.decoder.execution.group import join, share_inputs
from triptych.decoder.execution.passes import Passes
from triptych.decoder.scheduling.capacity import Capacity
from triptych.kernels.cuda.memory_budget import GpuMemoryBudget, reporting_out_of_memory
from triptych.kernels.selection import load_kernels
from triptych.models.layers.tensor_parallel import TensorParallelGroup
from triptych.models.registry import open_family

_SECOND_PLACE_SECONDS = 1


@reporting_out_of_memory("decoder")
def _follow(pipe: Connection, settings: Settings, ranks: TensorParallelGroup) -> None:
    family = open_family(settings, weights=False)
    kernels = load_kernels(settings, family.dtype(settings), family.cache_spec(ranks.count), ranks.rank)
    budget = GpuMemoryBudget.of(settings)
    model = family.load_language_model(kernels, settings.token_budget, ranks)
    pipe.send("")
    join(ranks, pipe.recv(), kernels.device)
    news = pipe.recv()
    while True:
        if budget:
            budget.reset_peak()
        news = _run_steps(pipe, Passes(model, news))


def _run_steps(pipe: Connection, passes: Passes) -> Capacity:
    """Until the first rank asks for a cache of another size."""
    while not isinstance(news := pipe.recv(), Capacity):
        step = passes.load(news)
        share_inputs(step.inputs)
        step.replay()
    return news


def _exit_with_the_first() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_the_first, daemon=True).start()
    pipe, ranks = Connection(int(sys.argv[1])), TensorParallelGroup()
    try:
        settings, ranks = pipe.recv()
        _follow(pipe, settings, ranks)
    except Exception as error:
        try:
            # If this only follows from another rank's death, that is what should be told.
            time.sleep(_SECOND_PLACE_SECONDS)
            pipe.send(f"rank {ranks.rank}: {error if isinstance(error, StartupError) else repr(error)}")
        finally:
            os._exit(1)


if __name__ == "__main__":
    main()
