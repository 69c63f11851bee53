"""Slows the decoder down while an encoder is using the same CPU cores.

A small decode step is bound by memory bandwidth: half the threads do it nearly as fast, and more requests
would cost little more. So while a tower runs, such steps use half the threads and come no faster than anyone
reads. The tower then finishes sooner, and its requests join steps that were going to run anyway. Any other
step takes twice as long on shared cores, so prefill chunks are shortened, and streams pause no longer than
usual. None of this happens while the encoders' threads and the decoder's fit the cores together.
"""

import time

from triptych.core.shared_cores import SharedCores
from triptych.decoder.scheduling.output import SchedulerOutput
from triptych.kernels.interface import Kernels

MAX_THROTTLED_TOKENS = 8
MIN_STEP_INTERVAL_SECONDS = 1 / 30
MAX_PAUSE_IN_STEPS = 2
"""The longest pause, as a multiple of a step's time. A longer one would cost streams more than it frees."""
MAX_PREFILL_TOKENS = 64


class EncoderBackoff:
    """Limits the decoder's steps for as long as an encoder on the same cores is busy."""

    def __init__(self, kernels: Kernels, shared_cores: SharedCores) -> None:
        self._kernels = kernels
        self._shared_cores = shared_cores
        self._last_step_time = time.monotonic()

    def max_prefill_tokens(self) -> int | None:
        """The limit on prefill tokens for the next step, or None if no encoder competes for the cores."""
        cores = self._shared_cores
        return MAX_PREFILL_TOKENS if cores.would_slow_encoders(cores.num_threads) else None

    def throttle(self, step: SchedulerOutput) -> None:
        """Before a small decode step that would slow an encoder, halves the threads and may pause."""
        cores = self._shared_cores
        num_tokens = sum([len(chunk.token_ids) for chunk in step.scheduled])
        is_small = step.is_decode_only and num_tokens <= MAX_THROTTLED_TOKENS
        is_throttled = is_small and cores.would_slow_encoders(cores.num_threads)
        self._kernels.halve_threads(is_throttled)
        if is_throttled and cores.would_slow_encoders(max(cores.num_threads // 2, 1)):
            step_seconds = time.monotonic() - self._last_step_time
            pause_seconds = min(MIN_STEP_INTERVAL_SECONDS - step_seconds, MAX_PAUSE_IN_STEPS * step_seconds)
            time.sleep(max(pause_seconds, 0))
        self._last_step_time = time.monotonic()
