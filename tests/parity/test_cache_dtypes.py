"""The KV cache's types under `--dtype` and `--quantization`: their choice, their memory and their loss."""

import pytest

from support import image_files
from support.in_process import Stages
from support.rounding_loss import answer_logprobs, divergence
from triptych.client import image, message
from triptych.core.settings import Settings
from triptych.kernels import selection
from triptych.kernels.cpu.backend import CpuKernels
from triptych.models.kv_cache_layout import KVCacheDtypes
from triptych.models.planning.kv_cache_memory import kv_bytes_per_token
from triptych.models.registry import open_family


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("auto", "auto", "auto")),
        ({"quantization": "fp8"}, ("auto", "auto", "auto")),
        ({"dtype": "half"}, ("auto", "auto", "int16")),
        ({"quantization": "int4"}, ("float16", "int8", "int16")),
        ({"quantization": "int8", "dtype": "bfloat16"}, ("auto", "int8", "int16")),
        ({"quantization": "int8", "dtype": "float32"}, ("auto", "auto", "auto")),
        ({"quantization": "int8", "kv_cache_dtype": "fp8_e4m3"}, ("fp8", "fp8", "int16")),
    ],
)
def test_the_flags_choose_each_caches_type(tiny_llama, options, expected):
    assert open_family(Settings(str(tiny_llama), **options)).kv_cache_dtypes == KVCacheDtypes(*expected)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "half"}, {"quantization": "int8"}])
def test_the_plan_counts_the_cache_that_the_kernels_make(tiny_llama, monkeypatch, kernels, options):
    monkeypatch.setattr(selection.torch, "set_num_threads", lambda _: None)

    def measure(**options):
        settings = Settings(str(tiny_llama), device="cpu", kernels=kernels, threads=1, **options)
        family = open_family(settings)
        loaded = selection.load_kernels(settings, family.dtype(settings))
        assert loaded.name.startswith("cpu" if kernels == "auto" else "reference")
        assert str(loaded.dtype) == f"torch.{family.dtype(settings)}"
        return loaded.block_bytes(family.kv_cache_layout().main_spec), kv_bytes_per_token(family, settings)

    divisor = 1 if kernels == "reference" and "dtype" not in options else 2
    assert measure(**options) == tuple(size // divisor for size in measure())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_dtype_stays_near_the_exact_answer_with_the_same_bits_in_any_batch(
    folders, cpu_kernels, dtype
):
    def ask(stages, text="Why?"):
        picture = image(image_files.noise(0, (150, 90)))
        return stages.chat([message("user", picture, text)], 8, logprobs=1, ignore_eos=True)

    exact = Stages(folders["qwen2"], cpu_kernels)
    narrow = Stages(folders["qwen2"], CpuKernels(2, dtype), dtype=dtype)
    [answer] = exact.tokens([ask(exact)])
    assert 0 < divergence(*(answer_logprobs(each, ask(each), answer) for each in (exact, narrow))) < 1e-3

    [alone] = narrow.run([ask(narrow)])
    in_chunks, _ = narrow.run([ask(narrow), ask(narrow, "How so?")], narrow.engine(max_num_batched_tokens=7))
    assert in_chunks.logprobs == alone.logprobs
