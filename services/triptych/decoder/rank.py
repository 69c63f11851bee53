"""A decoder's further rank. The first starts it; see `execution.group`."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from torch import distributed

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.decoder.execution.batch import Batch
from triptych.decoder.execution.group import join, share_inputs
from triptych.decoder.execution.runner import CAPTURED_SHAPES, step_inputs
from triptych.kernels.selection import load_kernels
from triptych.models.ranks import Ranks
from triptych.models.registry import open_family

_SECOND_PLACE_SECONDS = 1


def _follow(pipe: Connection, settings: Settings, ranks: Ranks) -> None:
    kernels = load_kernels(settings, ranks.count)
    model = open_family(settings, weights=False).load_language_model(
        kernels, settings.max_num_batched_tokens, ranks
    )
    pipe.send("")
    capacity, meeting_place = pipe.recv()
    caches, batch = kernels.allocate_cache(model.cache_spec, capacity.blocks), Batch(capacity, model)
    hidden = kernels.allocate_rows(capacity.step_tokens, model.hidden_size)
    join(ranks, meeting_place)
    distributed.barrier()

    @functools.lru_cache(CAPTURED_SHAPES)
    def captured(rows: int) -> Callable[[], None]:
        return kernels.capture(
            functools.partial(model.stack.run, hidden[:rows], batch.placement(rows), caches)
        )

    while True:
        rows, _ = batch.load(pipe.recv())
        share_inputs(step_inputs(model, hidden[:rows]))
        captured(rows)()


def _exit_with_the_first() -> None:
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_the_first, daemon=True).start()
    pipe, ranks = Connection(int(sys.argv[1])), Ranks()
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
