"""Every kernel builds for real cards, at real sizes. As a program, this file does the building."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SMALLEST_SHARED_MEMORY = 99 * 1024


def launch_every_form(kernels):
    from support.operations import attend, random_weight, sequence
    from triptych.kernels.interface import Activation, Norm

    x, numbers = (
        kernels.allocate_activations(70, 1280),
        torch.zeros(70, dtype=torch.int64, device=kernels.device),
    )
    kernels.norm(x, Norm(x[0], x[0], 1e-6), x)
    kernels.rotary_embedding(x, numbers, kernels.allocate_activations(8, 80))
    for kind, rows, activation in (
        ("plain", 70, Activation.GELU),
        ("nf4", 1, Activation.SWIGLU),
        ("awq", 70, Activation.GELU_TANH),
        ("fp8", 70, Activation.QUICK_GELU),
    ):
        layer = kernels.pack(random_weight(kind, 256, 1280), torch.zeros(256), activation)
        kernels.linear(x[:rows], layer, x[:rows, : layer.out_features], add=rows > 1)
    experts = kernels.group_experts([kernels.pack(torch.zeros(256, 1280), None, Activation.SWIGLU)] * 2)
    kernels.grouped_linear(x, experts, numbers[:2], x[:, :128])
    for rows, heads, spec in (
        (3, (8, 2, 128), {}),
        (1, (8, 2, 128), {"is_fp8": True}),
        (1, (16, 1, 576), {"latent_size": 512}),
    ):
        attend(kernels, [sequence(rows, 600, *heads)], *heads[1:], **spec)


@pytest.mark.triton
def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    from triptych.kernels.cuda import backend

    variables = {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    compilers = [
        subprocess.Popen(
            [sys.executable, __file__, *each], env=os.environ | variables, stdout=subprocess.PIPE
        )
        for each in (("80", "bfloat16", "float32"), ("90", "bfloat16", "float16"))
    ]
    source = "".join(each.read_text() for each in Path(backend.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[.*\]\(", source, re.MULTILINE))
    for output in [each.communicate()[0] for each in compilers]:
        built = json.loads(output)
        assert {name for name, _, _ in built} == launched
        assert all(size and shared <= SMALLEST_SHARED_MEMORY for _, size, shared in built), built


if __name__ == "__main__":
    from support.pretend_gpu import compiling_for
    from triptych.kernels.cuda.backend import CudaKernels

    sys.modules["flash_attn"] = None
    with compiling_for(int(sys.argv[1])) as gpu:
        for name in sys.argv[2:]:
            launch_every_form(CudaKernels(getattr(torch, name)))
    print(json.dumps([(each.name, len(each.asm["cubin"]), each.metadata.shared) for each in gpu.compiled]))
