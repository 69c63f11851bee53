"""The main program of a tensor-parallel worker. `execution/worker_group.py` starts it and sends it steps."""

import os
import sys
import threading
import time
from multiprocessing.connection import Connection

from triptych.core.errors import StartupError
from triptych.core.settings import DECODER, Settings
from triptych.decoder.execution.forward_runner import ForwardRunner
from triptych.decoder.execution.worker_group import broadcast_and_replay, init_process_group
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.saved_states import BlockCopy
from triptych.kernels.cuda.memory_budget import GpuMemoryBudget, reporting_out_of_memory
from triptych.kernels.selection import load_kernels
from triptych.models.layers.tensor_parallel import TensorParallelGroup
from triptych.models.registry import open_family, select_stage_weights

_ERROR_DELAY_SECONDS = 1


@reporting_out_of_memory("decoder")
def _run_worker(pipe: Connection, settings: Settings, tp_group: TensorParallelGroup) -> None:
    """Loads this rank's shard, and runs the first rank's steps until the process ends."""
    family = open_family(settings, weights=False)
    select_stage_weights(family, DECODER)
    kv_cache_spec = family.kv_cache_layout(tp_group.size).main_spec
    kernels = load_kernels(settings, family.dtype(settings), kv_cache_spec, tp_group.rank)
    budget = GpuMemoryBudget.from_settings(settings)
    model = family.load_language_model(kernels, family.max_step_tokens(settings), tp_group)
    # An empty error says that loading has succeeded.
    pipe.send("")
    init_process_group(tp_group, pipe.recv(), kernels.device)
    config = pipe.recv()
    while True:
        if budget:
            budget.reset_peak()
        config = _run_steps(pipe, ForwardRunner(model, config))


def _run_steps(pipe: Connection, runner: ForwardRunner) -> SchedulerConfig:
    """Runs steps until the first rank sends a new config, as it does after a GPU's profile run."""
    while True:
        message = pipe.recv()
        if isinstance(message, SchedulerConfig):
            return message
        if isinstance(message, BlockCopy):
            runner.kv_cache.copy_blocks(message.sources, message.destinations)
        else:
            broadcast_and_replay(runner.prepare(message))


def _exit_when_stdin_closes() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    """Runs a worker on the pipe whose descriptor is the first argument, and sends any error back on it."""
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    pipe = Connection(int(sys.argv[1]))
    tp_group = TensorParallelGroup()
    try:
        settings, tp_group = pipe.recv()
        _run_worker(pipe, settings, tp_group)
    except Exception as error:
        try:
            # If this error only follows from another rank's death, that death should be reported first.
            time.sleep(_ERROR_DELAY_SECONDS)
            pipe.send(f"rank {tp_group.rank}: {error if isinstance(error, StartupError) else repr(error)}")
        finally:
            os._exit(1)


if __name__ == "__main__":
    main()
