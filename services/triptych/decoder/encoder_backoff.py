"""Slows the decoder down while an encoder is using the same CPU cores.

A small decode step is bound by memory bandwidth: half the threads do it nearly as fast, and more requests
would cost little more. So while a tower runs, such steps use half the threads and come no faster than anyone
reads. The tower then finishes sooner, and its requests join steps that were going to run anyway. Any other
step takes twice as long on shared cores, so prefill chunks are shortened, and streams pause no longer than
usual.
"""

import time

from triptych.core.shared_cores import SharedCores
from triptych.decoder.scheduling.output import SchedulerOutput
from triptych.kernels.interface import Kernels

MAX_THROTTLED_REQUESTS = 8
MIN_STEP_INTERVAL_SECONDS = 1 / 30
MAX_PREFILL_TOKENS = 64


class EncoderBackoff:
    """Limits the decoder's steps for as long as an encoder on the same cores is busy."""

    def __init__(self, kernels: Kernels, shared_cores: SharedCores) -> None:
        self._kernels = kernels
        self._shared_cores = shared_cores
        self._last_step_time = time.monotonic()

    def max_prefill_tokens(self) -> int | None:
        """The limit on prefill tokens for the next step, or None if the encoder is idle."""
        return MAX_PREFILL_TOKENS if self._shared_cores.is_encoding() else None

    def throttle(self, step: SchedulerOutput) -> None:
        """Before a small decode step beside a busy encoder, halves the threads and waits out the interval."""
        is_small = step.is_decode_only and len(step.scheduled) <= MAX_THROTTLED_REQUESTS
        is_throttled = is_small and self._shared_cores.is_encoding()
        self._kernels.halve_threads(is_throttled)
        if is_throttled:
            time.sleep(max(self._last_step_time + MIN_STEP_INTERVAL_SECONDS - time.monotonic(), 0))
        self._last_step_time = time.monotonic()
