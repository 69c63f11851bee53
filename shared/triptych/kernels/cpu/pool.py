"""The threads that run a program, a line at a time.

Other processes want the same cores, so no thread ever waits for another to *arrive*. A line's tasks are
dealt out in ranges; a thread that has finished its own takes from the ends of the others', and whichever
finishes the last task opens the next line. A thread with nothing to take spins briefly, then sleeps.
"""

import ctypes
import threading
import weakref

import torch

from triptych.kernels.cpu.atomics import add, lock, pause, read, replace, sleep, unlock, wake_all, write
from triptych.kernels.cpu.jit import Floats, Ints, at, entry_point, floats_at, inlined, ints_at
from triptych.kernels.cpu.memory import reserve
from triptych.kernels.cpu.program import LINE_WORDS, TASKS, Program, run_task

# The shared state is an array of words. Those that threads write have 128 bytes each to themselves.
_SPACING = 16
_THREADS, _SCRATCH, _SCRATCH_BYTES, _CLOSED = range(4)
_LINE, _UNFINISHED, _EPOCH, _SLEEPERS, _MUTEX, _CONDITION, _RANGES = range(_SPACING, 8 * _SPACING, _SPACING)
_IDLE = 0
_END = 1 << 32
"""A range is one word: its end times this, plus its next task."""
_SPINS = 2000
"""Some tens of microseconds: longer than a decoding step's tasks, far shorter than a time slice."""


@inlined
def _claim(state: Ints, thread: int) -> int:
    """A task of the current line, or -1."""
    threads = state[_THREADS]
    for turn in range(threads):
        slot = _RANGES + (thread + turn) % threads * _SPACING
        while True:
            span = read(state, slot)
            end, first = span >> 32, span & (_END - 1)
            if first >= end:
                break
            if replace(state, slot, span, span - _END if turn else span + 1):
                return end - 1 if turn else first  # type: ignore[no-any-return]
    return -1


@inlined
def _announce(state: Ints) -> None:
    add(state, _EPOCH, 1)
    if read(state, _SLEEPERS):
        lock(at(state, _MUTEX))
        unlock(at(state, _MUTEX))
        wake_all(at(state, _CONDITION))


@inlined
def _wait(state: Ints, epoch: int) -> None:
    for _ in range(_SPINS):
        if read(state, _EPOCH) != epoch:
            return
        pause()
    lock(at(state, _MUTEX))
    add(state, _SLEEPERS, 1)
    while read(state, _EPOCH) == epoch:
        sleep(at(state, _CONDITION), at(state, _MUTEX))
    add(state, _SLEEPERS, -1)
    unlock(at(state, _MUTEX))


@inlined
def _scratch(state: Ints, thread: int) -> Floats:
    return floats_at(state[_SCRATCH] + thread * state[_SCRATCH_BYTES])


@inlined
def _open(state: Ints, thread: int, line: int) -> None:
    # A lone task is done sooner than it could be handed over.
    while ints_at(line)[TASKS] == 1:
        run_task(ints_at(line), 0, _scratch(state, thread))
        line += 8 * LINE_WORDS
    tasks, threads = ints_at(line)[TASKS], state[_THREADS]
    write(state, _UNFINISHED, tasks)
    write(state, _LINE, line if tasks else _IDLE)
    for owner in range(threads if tasks else 0):
        first, end = tasks * owner // threads, tasks * (owner + 1) // threads
        # An empty range is left alone: the line may be over, and the next dealt, before it is written.
        if first < end:
            write(state, _RANGES + owner * _SPACING, end * _END + first)
    _announce(state)


@entry_point
def _work(address: int, thread: int, program: int) -> None:
    """Thread 0 brings a program and returns when it has run. The others stay until the pool closes."""
    state = ints_at(address)
    opening = program
    while True:
        if opening:
            _open(state, thread, opening)
            opening = 0
        epoch = read(state, _EPOCH)
        task = _claim(state, thread)
        if task >= 0:
            # The line cannot change while a task of it is unfinished, so it is read after the claim.
            line = read(state, _LINE)
            run_task(ints_at(line), task, _scratch(state, thread))
            if add(state, _UNFINISHED, -1) == 1:
                opening = line + 8 * LINE_WORDS
        elif read(state, _CLOSED) or (thread == 0 and read(state, _LINE) == _IDLE):
            return
        else:
            _wait(state, epoch)


def _serve(state: torch.Tensor, thread: int) -> None:
    _work(state.data_ptr(), thread, 0)


def _close(state: torch.Tensor) -> None:
    state[_CLOSED] = 1
    empty = Program()
    _work(state.data_ptr(), 0, empty.seal())


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._state = reserve(8 * (_RANGES + threads * _SPACING)).view(torch.int64)
        self._state[_THREADS] = threads
        self._address = self._state.data_ptr()
        self._scratch_floats = 0
        self._one_program = threading.Lock()
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(ctypes.c_void_p(self._address + 8 * _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(self._address + 8 * _CONDITION), None)
        for thread in range(1, threads):
            threading.Thread(target=_serve, args=(self._state, thread), name="kernels", daemon=True).start()
        weakref.finalize(self, _close, self._state)

    def run(self, program: Program, first_line: int) -> None:
        with self._one_program:
            if program.scratch_floats > self._scratch_floats:
                self._scratch_floats = -(-program.scratch_floats // 1024) * 1024
                self._scratch = reserve(4 * self._scratch_floats * self.threads)
                self._state[_SCRATCH] = self._scratch.data_ptr()
                self._state[_SCRATCH_BYTES] = 4 * self._scratch_floats
            _work(self._address, 0, first_line)
