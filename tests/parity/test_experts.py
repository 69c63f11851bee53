"""Feed-forward layers against transformers' own, in each stored layout, whole and split over ranks."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextDecoderLayer
from transformers.models.glm_ocr.modeling_glm_ocr import GlmOcrTextMLP
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from triptych.checkpoints.hub import open_checkpoint
from triptych.checkpoints.weights import WeightReader
from triptych.kernels.interface import Activation
from triptych.kernels.quantization import FP8, quantize_fp8
from triptych.kernels.reference import ReferenceKernels, loop_over_experts
from triptych.kernels.split_linear import pack_fused
from triptych.models.layers.forward_batch import Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.mlp import MLP
from triptych.models.layers.moe import MoE, ParallelMoE
from triptych.models.layers.tensor_parallel import TensorParallelGroup
from triptych.models.specs import MLPSpec, MoESpec, NormSpec, ParallelMoESpec, RouterSpec

HIDDEN = 48
NUM_EXPERTS = 12
TOP_K = 3
BLOCK = (16, 8)
QWEN = MoESpec(NUM_EXPERTS, TOP_K, 40, RouterSpec("mlp.gate", renormalize=True))
QWEN_FIELDS = {"hidden_size": HIDDEN, "num_experts": NUM_EXPERTS, "num_experts_per_tok": TOP_K}
X = torch.randn(37, HIDDEN, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["tuned", "reference"])
def kernels(request, cpu_kernels):
    return cpu_kernels if request.param == "tuned" else ReferenceKernels()


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(1 if parameter.dim() == 1 else 0, 0.3)
    return module


def qwen_block(size):
    config = transformers.Qwen3MoeConfig(**QWEN_FIELDS, moe_intermediate_size=size, norm_topk_prob=True)
    return randomized(Qwen3MoeSparseMoeBlock(config))


def in_fp8(weight):
    """Rounds matrices in place to FP8 with a random scale for each block. Returns the codes and scales."""
    *experts, rows, columns = weight.shape
    scales = 1 + torch.rand(*experts, -(-rows // BLOCK[0]), columns // BLOCK[1])
    factors = scales.repeat_interleave(BLOCK[0], -2)[..., :rows, :].repeat_interleave(BLOCK[1], -1)
    codes = (weight / factors).to(FP8)
    weight.copy_(codes.float() * factors)
    return codes, scales


def stored(block, layout):
    tensors = block.state_dict(prefix="mlp.")
    gate_up, down = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
    if "fp8" in layout:
        for name in (gate_up, down):
            tensors[name], tensors[f"{name}_scale_inv"] = in_fp8(tensors[name])
    if "transposed" in layout:
        return {name: tensor.mT if tensor.dim() == 3 else tensor for name, tensor in tensors.items()}
    if layout == "modules":
        projections = [*tensors.pop(gate_up).chunk(2, dim=1), tensors.pop(down)]
        for name, weights in zip(("gate", "up", "down"), projections, strict=True):
            tensors |= {f"mlp.experts.{index}.{name}_proj.weight": each for index, each in enumerate(weights)}
    return tensors


def make_loader(folder, tensors, kernels):
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": BLOCK}}
    (folder / "config.json").write_text(json.dumps(config))
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors")
    return WeightLoader(WeightReader(open_checkpoint(str(folder), None, None)), kernels)


def run(layer, kernels, x=X, residual=None):
    out = torch.full_like(x, torch.nan) if residual is None else residual.clone()
    workspace = Workspace(len(X), kernels.allocate_activations)
    kernels.capture(lambda: layer.forward(x, workspace, out, residual is not None))()
    return out


def assert_ranks_add_up(layer_class, loader, spec, expected):
    """The first rank adds its share to a residual, and the second overwrites its buffer."""
    first, second = (
        layer_class(replace(loader, tp_group=TensorParallelGroup(rank, 2)), spec, HIDDEN) for rank in (0, 1)
    )
    total = run(first, loader.kernels, residual=X) + run(second, loader.kernels)
    torch.testing.assert_close(total, X + expected, atol=1e-4, rtol=1e-5)


# At 24 gate_up_proj is square, and at 48 down_proj is.
@pytest.mark.parametrize("size", [24, 40, 48])
@pytest.mark.parametrize("layout", ["modules", "fused", "transposed", "fp8", "transposed fp8"])
def test_every_layout_of_experts(tmp_path, cpu_kernels, layout, size):
    block = qwen_block(size)
    loader = make_loader(tmp_path, stored(block, layout), cpu_kernels)
    assert_ranks_add_up(MoE, loader, replace(QWEN, intermediate_size=size), block(X[None])[0])


def test_a_shared_expert_behind_a_sigmoid_gate(tmp_path, kernels):
    config = transformers.Qwen3_5MoeTextConfig(
        **QWEN_FIELDS, moe_intermediate_size=40, shared_expert_intermediate_size=20
    )
    block = randomized(Qwen3_5MoeSparseMoeBlock(config))
    shared = MLPSpec.gated("mlp.shared_expert", 20)
    spec = replace(QWEN, shared_experts=shared, shared_gate_name="mlp.shared_expert_gate")
    assert_ranks_add_up(MoE, make_loader(tmp_path, stored(block, "fused"), kernels), spec, block(X[None])[0])


def test_a_token_has_the_same_bits_in_any_batch(tmp_path, cpu_kernels):
    layer = MoE(make_loader(tmp_path, stored(qwen_block(40), "fused"), cpu_kernels), QWEN, HIDDEN)
    assert torch.equal(run(layer, cpu_kernels), torch.cat([run(layer, cpu_kernels, row[None]) for row in X]))


def test_a_captured_layer_is_one_native_call_that_routes_anew(tmp_path, cpu_kernels, monkeypatch):
    block = qwen_block(40)
    layer = MoE(make_loader(tmp_path, stored(block, "fused"), cpu_kernels), QWEN, HIDDEN)
    monkeypatch.setattr(cpu_kernels, "call_eagerly", lambda _: pytest.fail("the pass returns to Python"))
    x, out = torch.empty(2, *X.shape)
    workspace = Workspace(len(X), cpu_kernels.allocate_activations)
    replay = cpu_kernels.capture(lambda: layer.forward(x, workspace, out, False))
    for contents in (X, -X, X[:1]):
        x.copy_(contents)
        replay()
        torch.testing.assert_close(out, block(x[None])[0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("counts", [[0, 0, 1, 0], [100, 0, 0, 0], [0, 25, 49, 26], [1, 25, 25, 49]])
def test_a_grouped_gemm_has_the_bits_of_one_for_each_expert(cpu_kernels, counts, is_split):
    # Rows this wide make row blocks of 24. Experts may be stored in different ways.
    halves = torch.randn(4, 2, 20, 4096).bfloat16()
    weights = [[gate, up] for gate, up in halves]
    weights[1] = [quantize_fp8(halves[1, 0]), halves[1, 1] if is_split else quantize_fp8(halves[1, 1])]
    layers = [pack_fused(cpu_kernels, each, None, Activation.SWIGLU, small_batch=True) for each in weights]
    x = torch.randn(sum(counts), 4096)
    actual, expected = torch.full((2, len(x), 20), torch.nan)
    experts = cpu_kernels.group_experts(layers)
    cpu_kernels.capture(lambda: cpu_kernels.grouped_linear(x, experts, torch.tensor(counts), actual))()
    loop_over_experts(cpu_kernels, x, layers, torch.tensor(counts), expected)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_an_mlp_with_a_fused_gate(tmp_path, cpu_kernels, is_fp8):
    mlp = randomized(GlmOcrTextMLP(transformers.GlmOcrTextConfig(hidden_size=HIDDEN, intermediate_size=40)))
    tensors = mlp.state_dict(prefix="mlp.")
    if is_fp8:
        name = "mlp.gate_up_proj.weight"
        tensors[name], tensors[f"{name}_scale_inv"] = in_fp8(tensors[name])
    spec = MLPSpec(40, gate_name="mlp.gate_up_proj", up_name="mlp.gate_up_proj")
    assert_ranks_add_up(MLP, make_loader(tmp_path, tensors, cpu_kernels), spec, mlp(X))


def test_experts_beside_a_dense_mlp(tmp_path, kernels):
    config = transformers.Gemma4TextConfig(
        hidden_size=HIDDEN,
        intermediate_size=56,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=NUM_EXPERTS,
        top_k_experts=TOP_K,
        moe_intermediate_size=40,
    )
    oracle = randomized(Gemma4TextDecoderLayer(config, 0))
    oracle.self_attn.forward = lambda hidden_states, **_: (0 * hidden_states, None)
    oracle.post_feedforward_layernorm = torch.nn.Identity()
    router = RouterSpec("router.proj", renormalize=True, expert_scale_name="router.per_expert_scale")
    spec = ParallelMoESpec(
        mlp=MLPSpec(56, "gelu_pytorch_tanh"),
        mlp_output_norm=NormSpec("post_feedforward_layernorm_1", 1e-6),
        moe=MoESpec(NUM_EXPERTS, TOP_K, 40, router, activation="gelu_pytorch_tanh", name="experts"),
        moe_input_norm=NormSpec("pre_feedforward_layernorm_2", 1e-6),
        moe_output_norm=NormSpec("post_feedforward_layernorm_2", 1e-6),
        router_scale_name="router.scale",
    )
    layer = ParallelMoE(make_loader(tmp_path, oracle.state_dict(), kernels), spec, HIDDEN)
    workspace = Workspace(len(X), kernels.allocate_activations)
    output = layer.forward(X, oracle.pre_feedforward_layernorm(X), workspace)
    torch.testing.assert_close(X + output, oracle(X[None])[0], atol=1e-4, rtol=1e-5)
