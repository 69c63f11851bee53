"""Makes room for an encoder that is at work on the same cores.

A step of few rows waits on memory: half the threads do most of it, and more rows would cost little more.
So while a tower runs, such steps use half the threads, and come no faster than anyone reads. The tower then
finishes sooner, and its requests join steps that were to run anyway. Any other step takes twice as
long on shared cores, so prompts go in shorter chunks, and streams pause no longer than usual.
"""

import time

from triptych.core.shared_cores import SharedCores
from triptych.decoder.scheduling.plan import StepPlan
from triptych.kernels.interface import Kernels

FEW_ROWS = 8
STEP_SECONDS = 1 / 30
PREFILL_TOKENS = 64


class Courtesy:
    def __init__(self, kernels: Kernels, cores: SharedCores) -> None:
        self._kernels, self._cores = kernels, cores
        self._last_step = time.monotonic()

    def prefill_limit(self) -> int | None:
        return PREFILL_TOKENS if self._cores.is_encoding() else None

    def before(self, plan: StepPlan) -> None:
        yielding = plan.only_decodes and len(plan.chunks) <= FEW_ROWS and self._cores.is_encoding()
        self._kernels.halve_threads(yielding)
        if yielding:
            time.sleep(max(self._last_step + STEP_SECONDS - time.monotonic(), 0))
        self._last_step = time.monotonic()
