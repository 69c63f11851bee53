"""Models that run on transformers' layers, on the GPU back end against the reference one."""

import pytest
import torch
from transformers import core_model_loading

from support import fallback
from support.engines import Request, run_requests
from triptych.core.prompt import MediaSpan, Prompt
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.decoder.loading import load_engine
from triptych.kernels.cuda.backend import CudaKernels
from triptych.kernels.reference import ReferenceKernels
from triptych.models.registry import open_family
from triptych.models.towers.interface import run_to_completion

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not hasattr(core_model_loading, "apply_converters"),
        reason="the fallback needs apply_converters, which this transformers lacks",
    ),
]

SAVERS = {
    "mrope": fallback.save_paddleocr_vl,
    "tied_experts": lambda folder: fallback.save_text(
        folder, "mixtral", num_local_experts=3, num_hidden_layers=1, tie_word_embeddings=True
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_language_model_gives_the_references_tokens(gpu, tmp_path, name):
    SAVERS[name](tmp_path)
    prompt = Prompt(tuple(range(3, 14)), (MediaSpan("image", 1, 6, grid_width=3),))
    request = Request(prompt, SamplingParams(2, logprobs=1), [torch.randn(6, 64)])
    limits = {"max_num_batched_tokens": 8, "max_num_seqs": 2, "kv_cache_memory_bytes": 2**20}

    def answer(**choices):
        settings = Settings(str(tmp_path), dtype="float32", gpu_memory_utilization=0.5, **limits, **choices)
        return run_requests(load_engine(open_family(settings), settings), [request])[0]

    expected = answer(device="cpu", kernels="reference")
    actual = answer(device="cuda")
    assert (actual.error, actual.tokens) == (None, expected.tokens)
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_a_tower_matches_the_reference(gpu, folders):
    family = open_family(Settings(str(folders["llava"])))
    on_cpu, on_gpu = (
        family.load_tower(family.towers[0], kernels, 64)
        for kernels in (ReferenceKernels(), CudaKernels(torch.float32))
    )
    items = [on_cpu.dummy_inputs(largest=False)]
    [expected] = run_to_completion(on_cpu.encode(items))
    [actual] = run_to_completion(on_gpu.encode(items))
    assert actual.device.type == "cuda"
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=0)
