"""Times each kind of CPU kernel alone, in SmolVLM's forward passes under `--quantization int8`.

PYTHONPATH=tests python benchmarks/kernel_profile.py PICTURE

A pass's commands are recorded, and those of one kind are then replayed without the others. Figures are in ms.
"""

import statistics
import sys
import time
from pathlib import Path

from support.engines import Request
from support.in_process import Stages
from support.models import SMOLVLM, folder_of
from triptych.client import image, message
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.kernels.cpu.attention import Attention
from triptych.kernels.cpu.backend import CpuKernels
from triptych.kernels.cpu.command_buffer import CommandBuffer
from triptych.kernels.cpu.gemm import Gemm
from triptych.kernels.cpu.quantize_inputs import QuantizeInputs

NUM_THREADS = 2
NUM_REPLAYS = 15
PROMPT_TOKENS = 90
KINDS = {Gemm: "GEMMs", Attention: "attention", QuantizeInputs: "rounding inputs"}


class RecordingKernels(CpuKernels):
    """Keeps the commands of each pass. Every decoder step starts a new one."""

    def __init__(self):
        super().__init__(NUM_THREADS)
        self.passes = [[]]

    def capture(self, launch, *, as_graph=False):
        def run_step():
            self.passes.append([])
            launch()

        return run_step

    def _launch(self, operation, num_tasks, keep_alive, scratch_floats=0):
        self.passes[-1].append((operation, num_tasks, keep_alive, scratch_floats))
        super()._launch(operation, num_tasks, keep_alive, scratch_floats)

    def replay_ms(self, commands):
        buffer = CommandBuffer()
        for command in commands:
            buffer.append(*command)
        buffer.finalize()
        durations = []
        for _ in range(NUM_REPLAYS):
            start = time.perf_counter()
            self._full_pool.run(buffer)
            durations.append(time.perf_counter() - start)
        return 1000 * statistics.median(durations)


def report(title, kernels, all_commands):
    by_kind = {"all": all_commands}
    for command in all_commands:
        by_kind.setdefault(KINDS.get(type(command[0]), "the rest"), []).append(command)
    figures = [f"{kind} {kernels.replay_ms(commands):.3g}" for kind, commands in by_kind.items()]
    print(f"{title}: {', '.join(figures)}")


def report_step(title, stages, kernels, *, num_requests, max_tokens):
    prompts = [Prompt(tuple(range(first, first + PROMPT_TOKENS))) for first in range(100, 100 + num_requests)]
    requests = [Request(prompt, SamplingParams(max_tokens)) for prompt in prompts]
    kernels.passes = [[]]
    stages.run(requests)
    # This step gives the first request its last token, so all are running.
    report(title, kernels, kernels.passes[max_tokens])


def main(picture):
    kernels = RecordingKernels()
    stages = Stages(folder_of(SMOLVLM), kernels, quantization="int8")
    report_step("Decoding, 1 request", stages, kernels, num_requests=1, max_tokens=8)
    report_step("Decoding, 16 requests", stages, kernels, num_requests=16, max_tokens=8)
    report_step(f"Prefill, {PROMPT_TOKENS} tokens", stages, kernels, num_requests=1, max_tokens=1)

    [item] = stages.chat([message("user", image(picture, detail="low"), "What is this?")], 1).media
    kernels.passes = [[]]
    stages.embeddings(item)
    report("One crop", kernels, [command for commands in kernels.passes for command in commands])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
