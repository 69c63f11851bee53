"""One stream of a random 7B-shaped model on a GPU, beside transformers and the GPU's bandwidth."""

import gc
import logging
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import transformers

from support.engines import Request, run_requests
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.core.settings import DECODER, Settings
from triptych.decoder.loading import load_engine
from triptych.models.planning.inspection import open_and_check

QWEN2_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_hidden_layers": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
PROMPT = tuple(range(32))
TARGET = 0.7


def seconds(work: Callable[[], object]) -> float:
    """The median of three, after one that is not counted."""
    times = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def bandwidth(size: int) -> float:
    """Bytes a second: the better of reading, and of reading and writing."""
    source, target = torch.zeros(2, size // 4, device="cuda")
    return max(size / seconds(source.sum), 2 * size / seconds(lambda: target.copy_(source)))


def save_and_time(folder: str, sizes: dict[str, int], tokens: int, dtype: torch.dtype) -> tuple[int, float]:
    """The bytes that a step reads, and transformers' tokens a second."""
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**sizes), dtype=dtype)
    prompt = torch.tensor([PROMPT], device="cuda")
    options = {"max_new_tokens": tokens, "do_sample": False}
    rate = tokens / seconds(lambda: model.generate(prompt, **options))
    model.save_pretrained(folder, max_shard_size="4GB")
    return sum(each.nbytes for name, each in model.named_parameters() if "embed" not in name), rate


def time_ours(folder: str, tokens: int, dtype: str) -> float:
    settings = Settings(folder, device="cuda", dtype=dtype, enable_prefix_caching=False)
    engine = load_engine(*open_and_check(settings, DECODER))
    request = Request(Prompt(PROMPT), SamplingParams(tokens))

    def generate() -> None:
        [result] = run_requests(engine, [request])
        assert len(result.tokens) == tokens, result.error

    return tokens / seconds(generate)


def main(sizes: dict[str, int], tokens: int = 256, dtype: str = "bfloat16", probe_bytes: int = 2**32) -> None:
    speed = bandwidth(probe_bytes)
    with tempfile.TemporaryDirectory() as folder:
        step_bytes, theirs = save_and_time(folder, sizes, tokens, getattr(torch, dtype))
        print(f"{torch.cuda.get_device_name()}: {speed / 1e9:.0f} GB/s, and {step_bytes / 1e9:.2f} GB a step")
        gc.collect()
        torch.cuda.empty_cache()
        ours = time_ours(folder, tokens, dtype)
        limit = speed / step_bytes
    print(f"tokens a second: the limit {limit:.1f}, Triptych {ours:.1f}, transformers {theirs:.1f}")
    verdict = "met" if ours >= TARGET * limit else "missed"
    print(f"{ours / limit:.0%} of the limit; the target of {TARGET:.0%} is {verdict}")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main(QWEN2_7B)
