"""A work-stealing thread pool that runs a command buffer, one command at a time.

Other processes want the same cores, so there is no barrier at which a thread waits for a descheduled one.
A command's tasks are split into one range for each thread. A thread that has finished its own range steals
from the ends of the others, and whichever thread finishes the last task starts the next command. A thread
that finds no task spins briefly, then sleeps.
"""

import ctypes
import threading
import weakref

import torch

from triptych.core.kv_cache_spec import cdiv
from triptych.kernels.cpu.atomics import (
    atomic_load,
    atomic_store,
    compare_exchange,
    cond_broadcast,
    cond_wait,
    fetch_add,
    mutex_lock,
    mutex_unlock,
    spin_loop_hint,
)
from triptych.kernels.cpu.command_buffer import COMMAND_WORDS, NUM_TASKS, CommandBuffer, run_task
from triptych.kernels.cpu.jit import FloatPtr, IntPtr, advance, entry_point, float_ptr, inlined, int_ptr
from triptych.kernels.cpu.memory import reserve

# Indices into the threads' shared state, an array of int64 words. Only Python writes the first four.
_NUM_THREADS = 0
_SCRATCH_ADDRESS = 1
_SCRATCH_BYTES_PER_THREAD = 2
_IS_CLOSED = 3
_PADDED_WORDS = 16
"""Each field that threads write has 128 bytes to itself, against false sharing."""
_COMMAND = 1 * _PADDED_WORDS
"""The address of the command that is running, or _NO_COMMAND."""
_NUM_UNFINISHED_TASKS = 2 * _PADDED_WORDS
_EPOCH = 3 * _PADDED_WORDS
"""A counter that goes up when a command starts or a buffer ends. Idle threads wait for it to change."""
_NUM_SLEEPING = 4 * _PADDED_WORDS
_MUTEX = 5 * _PADDED_WORDS
_CONDITION = 6 * _PADDED_WORDS
_TASK_RANGES = 7 * _PADDED_WORDS
"""The first of the threads' ranges of unclaimed tasks. Each is one word: end * _RANGE_END_UNIT + start."""

_RANGE_END_UNIT = 1 << 32
_NO_COMMAND = 0
_NO_TASK = -1
_COMMAND_BYTES = 8 * COMMAND_WORDS
_NUM_SPINS = 2000
"""Spinning takes some tens of microseconds: longer than a decode step's tasks, far less than a time slice."""


@inlined
def _claim_task(state: IntPtr, thread: int) -> int:
    """Takes a task of the running command, from the thread's own range if it can, or returns _NO_TASK."""
    num_threads = state[_NUM_THREADS]
    for distance in range(num_threads):
        index = _TASK_RANGES + (thread + distance) % num_threads * _PADDED_WORDS
        while True:
            task_range = atomic_load(state, index)
            start: int = task_range & (_RANGE_END_UNIT - 1)
            end: int = task_range >> 32
            if start >= end:
                break
            is_stealing = distance > 0
            remaining = task_range - _RANGE_END_UNIT if is_stealing else task_range + 1
            if compare_exchange(state, index, task_range, remaining):
                return end - 1 if is_stealing else start
    return _NO_TASK


@inlined
def _notify_all(state: IntPtr) -> None:
    """Starts a new epoch, and wakes the threads that are asleep."""
    fetch_add(state, _EPOCH, 1)
    if atomic_load(state, _NUM_SLEEPING):
        # Taking the mutex waits out a thread that has checked the epoch but is not yet asleep.
        mutex_lock(advance(state, _MUTEX))
        mutex_unlock(advance(state, _MUTEX))
        cond_broadcast(advance(state, _CONDITION))


@inlined
def _wait_for_next_epoch(state: IntPtr, epoch: int) -> None:
    for _ in range(_NUM_SPINS):
        if atomic_load(state, _EPOCH) != epoch:
            return
        spin_loop_hint()
    mutex_lock(advance(state, _MUTEX))
    fetch_add(state, _NUM_SLEEPING, 1)
    while atomic_load(state, _EPOCH) == epoch:
        cond_wait(advance(state, _CONDITION), advance(state, _MUTEX))
    fetch_add(state, _NUM_SLEEPING, -1)
    mutex_unlock(advance(state, _MUTEX))


@inlined
def _thread_scratch(state: IntPtr, thread: int) -> FloatPtr:
    return float_ptr(state[_SCRATCH_ADDRESS] + thread * state[_SCRATCH_BYTES_PER_THREAD])


@inlined
def _start_command(state: IntPtr, thread: int, command: int) -> None:
    """Distributes the tasks of the command at address `command`, or marks the buffer as finished."""
    # A single task is done sooner than it could be handed to another thread.
    while int_ptr(command)[NUM_TASKS] == 1:
        run_task(int_ptr(command), 0, _thread_scratch(state, thread))
        command += _COMMAND_BYTES
    num_tasks = int_ptr(command)[NUM_TASKS]
    num_threads = state[_NUM_THREADS]
    atomic_store(state, _NUM_UNFINISHED_TASKS, num_tasks)
    atomic_store(state, _COMMAND, command if num_tasks else _NO_COMMAND)
    for index in range(num_threads if num_tasks else 0):
        start = num_tasks * index // num_threads
        end = num_tasks * (index + 1) // num_threads
        # An empty range is not written: by then the command may be over, and the word hold the next one's.
        if start < end:
            atomic_store(state, _TASK_RANGES + index * _PADDED_WORDS, end * _RANGE_END_UNIT + start)
    _notify_all(state)


@entry_point
def _worker_loop(state_address: int, thread: int, first_command: int) -> None:
    """Claims and runs tasks.

    Thread 0 is the caller of `ThreadPool.run`: it passes a buffer's first command, and returns when the
    buffer has run. The other threads pass _NO_COMMAND, and return when the pool closes.
    """
    state = int_ptr(state_address)
    command_to_start = first_command
    while True:
        if command_to_start != _NO_COMMAND:
            _start_command(state, thread, command_to_start)
            command_to_start = _NO_COMMAND
        epoch = atomic_load(state, _EPOCH)
        task = _claim_task(state, thread)
        if task >= 0:
            # The command cannot change while one of its tasks is unfinished, so it is read after the claim.
            command = atomic_load(state, _COMMAND)
            run_task(int_ptr(command), task, _thread_scratch(state, thread))
            if fetch_add(state, _NUM_UNFINISHED_TASKS, -1) == 1:
                command_to_start = command + _COMMAND_BYTES
        elif atomic_load(state, _IS_CLOSED) or (thread == 0 and atomic_load(state, _COMMAND) == _NO_COMMAND):
            return
        else:
            _wait_for_next_epoch(state, epoch)


def _run_worker(state: torch.Tensor, thread: int) -> None:
    """Runs a background thread, whose reference to `state` keeps that memory alive until it exits."""
    _worker_loop(state.data_ptr(), thread, _NO_COMMAND)


def _close(state: torch.Tensor) -> None:
    """Makes the background threads exit. Running an empty buffer wakes them."""
    state[_IS_CLOSED] = 1
    empty = CommandBuffer()
    empty.finalize()
    _worker_loop(state.data_ptr(), 0, empty.address)


class ThreadPool:
    """A pool of `num_threads` threads, counting the caller of `run`. It closes when garbage-collected."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._state = reserve(8 * (_TASK_RANGES + num_threads * _PADDED_WORDS)).view(torch.int64)
        self._state[_NUM_THREADS] = num_threads
        self._state_address = self._state.data_ptr()
        self._scratch_floats = 0
        self._run_lock = threading.Lock()
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(ctypes.c_void_p(self._state_address + 8 * _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(self._state_address + 8 * _CONDITION), None)
        for thread in range(1, num_threads):
            threading.Thread(
                target=_run_worker, args=(self._state, thread), name="kernels", daemon=True
            ).start()
        weakref.finalize(self, _close, self._state)

    def progress(self) -> int:
        """Returns a number that changes whenever a command starts or a task ends."""
        return int(self._state[_EPOCH]) * _RANGE_END_UNIT - int(self._state[_NUM_UNFINISHED_TASKS])

    def run(self, commands: CommandBuffer) -> None:
        """Runs a finalized command buffer to its end. Concurrent callers run one after another."""
        with self._run_lock:
            if commands.scratch_floats > self._scratch_floats:
                self._scratch_floats = cdiv(commands.scratch_floats, 1024) * 1024
                self._scratch = reserve(4 * self._scratch_floats * self.num_threads)
                self._state[_SCRATCH_ADDRESS] = self._scratch.data_ptr()
                self._state[_SCRATCH_BYTES_PER_THREAD] = 4 * self._scratch_floats
            _worker_loop(self._state_address, 0, commands.address)
