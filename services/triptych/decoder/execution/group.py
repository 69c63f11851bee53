"""The further ranks of a decoder, as its child processes.

The first rank does all that is about requests: embeddings, media and sampling. It tells the others each
step's chunks through a pipe, and sends them its input rows. They only run their share of the layers.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import torch
from torch import Tensor, distributed

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.decoder.scheduling.capacity import Capacity
from triptych.decoder.scheduling.plan import Chunk
from triptych.models.layers.tensor_parallel import TensorParallelGroup

_LAST_WORDS_SECONDS = 2


class GroupFailure(StartupError):
    """The ranks are out of step for good."""


def join(ranks: TensorParallelGroup, meeting_place: str, device: torch.device) -> None:
    # All are on one machine, and nobody else is to reach them.
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    backend, card = ("gloo", None) if device.type == "cpu" else ("nccl", device)
    distributed.init_process_group(
        backend, f"file://{meeting_place}", rank=ranks.rank, world_size=ranks.count, device_id=card
    )
    distributed.barrier()


def share_inputs(tensors: Sequence[Tensor]) -> None:
    """From the first rank to the others."""
    for tensor in tensors:
        distributed.broadcast(whole := tensor.contiguous(), 0)
        tensor.copy_(whole)


class Group:
    def __init__(self, settings: Settings) -> None:
        """Starts the others loading."""
        self.ranks = TensorParallelGroup(0, settings.tensor_parallel_size)
        self.on_failure: Callable[[str], None] = lambda _: None
        self._pipes: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._failure, self._has_failed = "", threading.Event()
        for rank in range(1, self.ranks.count):
            ours, theirs = Pipe()
            command = [sys.executable, "-P", "-m", "triptych.decoder.rank", str(theirs.fileno())]
            # A rank exits when its standard input closes, as it does however this process ends.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0
            )
            theirs.close()
            ours.send((settings, TensorParallelGroup(rank, self.ranks.count)))
            self._pipes.append(ours)
            self._processes.append(process)

    def assemble(self, device: torch.device) -> None:
        for index in range(len(self._pipes)):
            if problem := self._hear(index):
                raise GroupFailure(problem)
        with tempfile.TemporaryDirectory(prefix="triptych-") as folder:
            self.tell(place := str(Path(folder, "ranks")))
            join(self.ranks, place, device)
        for index in range(len(self._pipes)):
            threading.Thread(target=self._watch, args=[index], name="rank", daemon=True).start()

    def tell(self, news: str | Capacity | list[Chunk]) -> None:
        message = pickle.dumps(news)
        for pipe in self._pipes:
            pipe.send_bytes(message)

    def run(self, chunks: list[Chunk], inputs: Sequence[Tensor], replay: Callable[[], None]) -> None:
        try:
            self.tell(chunks)
            share_inputs(inputs)
            replay()
        except Exception as error:
            self._has_failed.wait(_LAST_WORDS_SECONDS)
            raise GroupFailure(self._failure or f"rank 0 failed: {error!r}") from None

    def _hear(self, index: int) -> str:
        """Nothing once the rank has loaded; otherwise why it has ended."""
        with suppress(EOFError, OSError):
            return str(self._pipes[index].recv())
        return f"rank {index + 1} has died, with the status {self._processes[index].wait()}"

    def _watch(self, index: int) -> None:
        problem = self._hear(index)
        self._failure = self._failure or problem
        self._has_failed.set()
        self.on_failure(self._failure)
