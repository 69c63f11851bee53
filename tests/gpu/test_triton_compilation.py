"""Every Triton kernel compiles for real GPUs, at real sizes. As a script, this file does the compiling."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.kernel_inputs import random_sequence, random_weight, run_attention, sliding_window_ranges
from triptych.kernels.cuda import backend
from triptych.kernels.interface import Activation, Norm

SMALLEST_SHARED_MEMORY_BYTES = 99 * 1024
DTYPES_BY_COMPUTE_CAPABILITY = {"80": ["bfloat16", "float32"], "90": ["bfloat16", "float16"]}


def launch_every_variant(kernels):
    x = kernels.allocate_activations(70, 1280)
    zeros = torch.zeros(70, dtype=torch.int64, device=kernels.device)
    kernels.norm(x, Norm(x[0], x[0], 1e-6), x)
    kernels.norm(x, Norm(x[0], None, 1e-6), x, add=True)
    kernels.rotary_embedding(x, zeros, kernels.allocate_activations(8, 80))
    kernels.rotary_embedding(x, zeros, kernels.allocate_activations(8, 64), 256, is_neox_style=False)

    for weight_format, num_tokens, activation in (
        ("plain", 70, Activation.GELU),
        ("plain", 70, Activation.GEGLU_TANH),
        ("nf4", 1, Activation.SWIGLU),
        ("awq", 70, Activation.GELU_TANH),
        ("fp8", 70, Activation.QUICK_GELU),
        ("int8", 1, Activation.GELU_TANH_AND_MUL),
    ):
        layer = kernels.pack(random_weight(weight_format, 256, 1280), torch.zeros(256), activation)
        kernels.linear(x[:num_tokens], layer, x[:num_tokens, : layer.out_features], add=num_tokens > 1)
    # These are too short for split-K.
    for num_tokens in (1, 70):
        layer = kernels.pack(random_weight("awq", 256, 256), torch.zeros(256), Activation.SWIGLU)
        kernels.linear(x[:num_tokens, :256], layer, x[:num_tokens, :128])
    expert = kernels.pack(torch.zeros(256, 1280), None, Activation.SWIGLU)
    kernels.grouped_linear(x, kernels.group_experts([expert, expert]), zeros[:2], x[:, :128])
    reordered = kernels.pack(random_weight("int4-ordered", 128, 1280), None, Activation.SILU_AND_MUL)
    kernels.grouped_linear(x, kernels.group_experts([reordered, expert]), zeros[:2], x[:, :128])

    for query_len, num_heads, num_kv_heads, head_size, options in (
        (3, 8, 2, 128, {}),
        (3, 8, 4, 256, {"kv_ranges": sliding_window_ranges(3, 600, 512)}),
        (1, 8, 4, 256, {"sliding_window": 512}),
        (3, 8, 1, 512, {}),
        (1, 8, 1, 512, {}),
        (1, 8, 2, 128, {"cache_dtype": "fp8"}),
        (1, 16, 1, 576, {"latent_size": 512}),
    ):
        # Only the longer one is split.
        for kv_len in (100, 600):
            sequence = random_sequence(query_len, kv_len, num_heads, num_kv_heads, head_size)
            run_attention(kernels, [sequence], num_kv_heads, head_size, **options)


def names_of_launched_kernels():
    source = "".join(path.read_text() for path in Path(backend.__file__).parent.glob("*.py"))
    return set(re.findall(r"^ +(_\w+)\[.*\]\(", source, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.triton
def test_every_kernel_compiles_for_sm_80_and_sm_90():
    # Triton's usual cache is keyed by source and target, so only kernels that changed are compiled again.
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = []
    for compute_capability, dtypes in DTYPES_BY_COMPUTE_CAPABILITY.items():
        command = [sys.executable, __file__, compute_capability, *dtypes]
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
    outputs = [process.communicate()[0] for process in processes]
    for output in outputs:
        compiled = json.loads(output)
        assert {kernel["name"] for kernel in compiled} == names_of_launched_kernels()
        for kernel in compiled:
            assert kernel["cubin_bytes"] > 0, kernel
            assert kernel["shared_bytes"] <= SMALLEST_SHARED_MEMORY_BYTES, kernel


def main(compute_capability, *dtypes):
    from support.fake_gpu import compiling_for

    sys.modules["flash_attn"] = None
    with compiling_for(int(compute_capability)) as gpu:
        for dtype in dtypes:
            launch_every_variant(backend.CudaKernels(getattr(torch, dtype)))
    compiled = [
        {"name": kernel.name, "cubin_bytes": len(kernel.asm["cubin"]), "shared_bytes": kernel.metadata.shared}
        for kernel in gpu.compiled
    ]
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(*sys.argv[1:])
