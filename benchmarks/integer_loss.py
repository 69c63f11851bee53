"""What each lossy mode loses on real weights, beside Q8_0 and Q4_0 simulated in torch.

PYTHONPATH=tests python benchmarks/integer_loss.py PICTURE...

Each figure is the KL divergence from the exact model, in nats a token, over the exact model's own answers.
"""

import functools
import statistics
import sys
from pathlib import Path

from support.in_process import Stages
from support.models import SMOLLM, SMOLVLM, folder_of
from support.oracle import ChatOracle
from support.rounding_loss import chat_losses
from triptych.client import image, message
from triptych.kernels.cpu.backend import CpuKernels
from triptych.v1.content_pb2 import Message

NUM_TOKENS = 96
DTYPES = ("float16", "bfloat16")
METHODS = (*DTYPES, "int8", "int4")
QUESTIONS = (
    "Explain how a rainbow forms.",
    "Write a Python function that merges two sorted lists.",
    "Tell me a story about a lighthouse.",
)


def report(name: str, conversations: list[list[Message]]) -> None:
    folder = folder_of(name)

    @functools.cache
    def make_stages(method: str | None) -> Stages:
        if method in DTYPES:
            return Stages(folder, CpuKernels(2, method), dtype=method)
        return Stages(folder, CpuKernels(2), quantization=method)

    oracle = ChatOracle(folder)
    losses = [chat_losses(make_stages, oracle, messages, NUM_TOKENS, METHODS) for messages in conversations]
    means = [f"{method} {statistics.mean(each[method] for each in losses):.2g}" for method in losses[0]]
    print(f"{name}, {NUM_TOKENS * len(losses)} tokens: {', '.join(means)}", flush=True)


if __name__ == "__main__":
    pictures = [image(Path(path).read_bytes(), detail="low") for path in sys.argv[1:]]
    report(SMOLVLM, [[message("user", picture, "Describe it in detail.")] for picture in pictures])
    report(SMOLLM, [[message("user", question)] for question in QUESTIONS])
