"""The other tensor-parallel ranks of a decoder, as worker subprocesses of the first.

The first rank does everything that concerns requests: embeddings, media and sampling. It sends the workers
each step's chunks through a pipe and its input embeddings by broadcast. A worker only runs its shard of the
layers; see `decoder/worker.py`.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

import torch
from torch import distributed

from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.decoder.execution.forward_runner import CapturedForward
from triptych.decoder.scheduling.config import SchedulerConfig
from triptych.decoder.scheduling.output import ScheduledRequest
from triptych.decoder.scheduling.saved_states import BlockCopy
from triptych.models.layers.tensor_parallel import TensorParallelGroup

_WORKER_ERROR_WAIT_SECONDS = 2
"""How long a failed step waits for a worker's own error, which names the cause better."""


class WorkerGroupError(StartupError):
    """A rank has failed, so the decoder cannot run another step."""


def init_process_group(tp_group: TensorParallelGroup, rendezvous_file: str, device: torch.device) -> None:
    """Joins torch's process group, over gloo on a CPU and NCCL on a GPU, and waits for all ranks."""
    # All ranks are on one machine, and nobody else is to reach them.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    is_cpu = device.type == "cpu"
    distributed.init_process_group(
        backend="gloo" if is_cpu else "nccl",
        init_method=f"file://{rendezvous_file}",
        rank=tp_group.rank,
        world_size=tp_group.size,
        device_id=None if is_cpu else device,
    )
    distributed.barrier()


def broadcast_and_replay(forward: CapturedForward) -> None:
    """Copies the first rank's inputs to all ranks, and runs the forward pass. Every rank calls this."""
    for tensor in forward.broadcast_inputs:
        contiguous = tensor.contiguous()
        distributed.broadcast(contiguous, src=0)
        tensor.copy_(contiguous)
    forward.replay()


class WorkerGroup:
    """The first rank's handle on the worker processes."""

    def __init__(self, settings: Settings) -> None:
        """Starts the workers, which load their shards while this rank loads its own."""
        self.tp_group = TensorParallelGroup(rank=0, size=settings.tensor_parallel_size)
        self.on_failure: Callable[[str], None] = lambda _: None
        """Called on another thread with the cause, when a worker has ended."""
        self._pipes: dict[int, Connection] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        # NCCL's monitor polls this file while the group lives. Having no name, it is never left behind.
        self._rendezvous_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._first_error = ""
        self._has_failed = threading.Event()
        for rank in range(1, self.tp_group.size):
            pipe, worker_pipe = Pipe()
            command = [sys.executable, "-P", "-m", "triptych.decoder.worker", str(worker_pipe.fileno())]
            # A worker exits when its standard input closes, which happens however this process ends.
            self._processes[rank] = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=[worker_pipe.fileno()], process_group=0
            )
            worker_pipe.close()
            pipe.send((settings, TensorParallelGroup(rank, self.tp_group.size)))
            self._pipes[rank] = pipe

    def connect(self, device: torch.device) -> None:
        """Waits until every worker has loaded its shard, and forms the process group."""
        for rank in self._pipes:
            if error := self._receive_error(rank):
                raise WorkerGroupError(error)
        rendezvous_file = f"/proc/{os.getpid()}/fd/{self._rendezvous_file.fileno()}"
        self.broadcast(rendezvous_file)
        init_process_group(self.tp_group, rendezvous_file, device)
        for rank in self._pipes:
            threading.Thread(target=self._monitor, args=[rank], name="rank", daemon=True).start()

    def broadcast(self, message: str | SchedulerConfig | BlockCopy | Sequence[ScheduledRequest]) -> None:
        """Sends every worker the rendezvous file, a config to allocate its KV cache for, a copy or a step."""
        data = pickle.dumps(message)
        for pipe in self._pipes.values():
            pipe.send_bytes(data)

    def run_step(self, chunks: Sequence[ScheduledRequest], forward: CapturedForward) -> None:
        """Runs a forward pass on all ranks. Raises WorkerGroupError if any fails."""
        with self._reporting_failure():
            self.broadcast(chunks)
            broadcast_and_replay(forward)

    def copy_blocks(self, copy: BlockCopy) -> None:
        """Has every worker make a copy in its own cache. Raises WorkerGroupError if any has failed."""
        with self._reporting_failure():
            self.broadcast(copy)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed.wait(_WORKER_ERROR_WAIT_SECONDS)
            raise WorkerGroupError(self._first_error or f"rank 0 failed: {error!r}") from None

    def _receive_error(self, rank: int) -> str:
        """Waits for a worker's next message: empty once it has loaded, and otherwise why it has ended."""
        with suppress(EOFError, OSError):
            return str(self._pipes[rank].recv())
        return f"rank {rank} has died, with the status {self._processes[rank].wait()}"

    def _monitor(self, rank: int) -> None:
        error = self._receive_error(rank)
        self._first_error = self._first_error or error
        self._has_failed.set()
        self.on_failure(self._first_error)
