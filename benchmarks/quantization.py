"""Memory, speed and loss of quality for each format: PYTHONPATH=tests python benchmarks/quantization.py"""

import math
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch

from support import models, quantizing
from support.engines import Request
from support.in_process import Stages
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.kernels.cpu.backend import CpuKernels

TOKENS = 128
FORMATS = {
    "NF4": ("nf4", {}),
    "AWQ's format": ("awq", {"group": 64}),
    "W4A16": ("w4a16", {"group": 32}),
    "W8A8": ("w8a8", {}),
    "GPTQ's format": ("gptq", {"group": 64}),
    "GPTQ's, with activation order": ("gptq-act-order", {"group": 64}),
}
"""The method and options of each checkpoint that is quantized beforehand."""


def measure(stages: Stages, token_ids: list[int]) -> tuple[float, torch.Tensor]:
    """Returns the MiB of the layers' weights, and the log-probabilities after each prefix of the text."""
    model = stages.model
    linears = [
        linear
        for layer in model.transformer.layers
        for linear in (layer.mixer.qkv_proj, layer.mixer.o_proj, layer.mlp.up_proj, layer.mlp.down_proj)
    ]
    all_logits = []
    compute_logits = model.compute_logits

    def compute_and_keep_logits(hidden_states: torch.Tensor, logits: torch.Tensor) -> None:
        compute_logits(hidden_states, logits)
        model.kernels.call_eagerly(lambda: all_logits.append(logits.clone()))

    model.compute_logits = compute_and_keep_logits
    engine = stages.engine()
    for length in range(1, len(token_ids)):
        stages.run([Request(Prompt(tuple(token_ids[:length])), SamplingParams(1))], engine)
    model.compute_logits = compute_logits
    return sum(linear.weight.nbytes for linear in linears) / 2**20, torch.cat(all_logits).log_softmax(1)


def speed(stages: Stages) -> float:
    """Returns one stream's tokens a second."""
    engine = stages.engine()
    start = time.perf_counter()
    stages.run([Request(Prompt((1, 2, 3)), SamplingParams(TOKENS))], engine)
    return TOKENS / (time.perf_counter() - start)


def main(name: str, folder: Path) -> None:
    source = models.folder_of(name)
    kernels = CpuKernels(2)
    cases = {
        "16 bits": Stages(source, kernels),
        "FP8 cache": Stages(source, kernels, kv_cache_dtype="fp8"),
        "FP8 at load": Stages(source, kernels, quantization="fp8"),
    }
    for title, (method, options) in FORMATS.items():
        packed, _ = quantizing.quantize(source, folder / method, method, "vision|connector", **options)
        cases[title] = Stages(packed, kernels)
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
