"""Memory, speed and loss of quality for each format: PYTHONPATH=tests python benchmarks/quantization.py"""

import math
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch

from support import models, quantizing
from support.in_process import Stages
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.kernels.cpu.backend import CpuKernels
from triptych.tokenizer.job import ProcessedRequest

TOKENS = 128


def measure(stages: Stages, text: list[int]) -> tuple[float, torch.Tensor]:
    """The layers' MiB, and the log-probabilities after each beginning of the text."""
    parts = [
        part
        for layer in stages.model.stack.layers
        for part in (layer.attention.qkv, layer.output, layer.up, layer.down)
    ]
    engine, rows, project = stages.engine(), [], stages.model.project
    stages.model.project = lambda hidden, logits: (
        project(hidden, logits),
        stages.model.kernels.call_eagerly(lambda: rows.append(logits.clone())),
    )
    for length in range(1, len(text)):
        stages.run([ProcessedRequest(Prompt(tuple(text[:length])), SamplingParams(1))], engine)
    stages.model.project = project
    return sum(part.weight.nbytes for part in parts) / 2**20, torch.cat(rows).log_softmax(1)


def speed(stages: Stages) -> float:
    engine, start = stages.engine(), time.perf_counter()
    stages.run([ProcessedRequest(Prompt((1, 2, 3)), SamplingParams(TOKENS))], engine)
    return TOKENS / (time.perf_counter() - start)


def main(name: str, folder: Path) -> None:
    source, kernels = models.folder_of(name), CpuKernels(2)
    cases = {
        "16 bits": Stages(source, kernels),
        "FP8 cache": Stages(source, kernels, kv_cache_dtype="fp8"),
        "FP8 at load": Stages(source, kernels, quantization="fp8"),
        "NF4": Stages(quantizing.quantize(source, folder / "a", "nf4", "vision|connector")[0], kernels),
        "AWQ's format": Stages(
            quantizing.quantize(source, folder / "b", "awq", "vision|connector", group=64)[0], kernels
        ),
    }
    text = cases["16 bits"].tokenizer.vocabulary.encode_raw(" ".join(topics["objects"].split()))[:512]
    figures = {title: measure(stages, text) for title, stages in cases.items()}
    torch.set_num_threads(1)
    speeds = zip(*([speed(stages) for stages in cases.values()] for _ in range(3)), strict=True)
    exact = figures["16 bits"][1]
    for (title, (size, logprobs)), rates in zip(figures.items(), speeds, strict=True):
        perplexity = math.exp(-logprobs[range(len(logprobs)), text[1:]].mean())
        divergence = (exact.exp() * (exact - logprobs)).sum(1).mean()
        rate = statistics.median(rates)
        print(f"{name} | {title} | {size:.0f} MiB | {rate:.0f}/s | {perplexity:.1f} | {divergence:.3f}")


if __name__ == "__main__":
    for model in (models.SMOLLM, models.SMOLVLM):
        with tempfile.TemporaryDirectory() as temporary:
            main(model, Path(temporary))
