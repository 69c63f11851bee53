"""The choice and the weights of experts, against transformers' routers."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from support import deepseek
from support.models import edit_json
from triptych.checkpoints.weights import WeightReader
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.layers.forward_batch import Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.router import Router
from triptych.models.registry import open_family

EXPERTS = {"hidden_size": 64, "n_routed_experts": 72, "num_experts_per_tok": 6}
PUBLISHED = deepseek.SIGMOID_ROUTING | {"n_group": 1, "topk_group": 1}
GROUPS = {"n_group": 8, "topk_group": 3}


@pytest.fixture(params=["tuned", "reference"])
def kernels(request, cpu_kernels):
    return cpu_kernels if request.param == "tuned" else ReferenceKernels(torch.bfloat16)


def load_router(folder, fields, bias, kernels):
    (folder / "config.json").write_text("{}")
    language = deepseek.LANGUAGE | EXPERTS | fields
    edit_json(folder / "config.json", model_type="deepseek_vl_v2", language_config=language, vision_config={})
    tensors = {"mlp.gate.weight": torch.zeros(72, 64), "mlp.gate.e_score_correction_bias": bias}
    save_file(tensors, folder / "model.safetensors")
    family = open_family(Settings(str(folder)))
    loader = WeightLoader(WeightReader(family.checkpoint, 1), kernels)
    return Router(loader, family.language_model.layers[-1].mlp, 64)


def select(router, logits):
    assignment = router.select_experts(logits, Workspace(len(logits), torch.empty))
    return assignment.topk_weights, assignment.topk_ids


def by_expert(weights, ids):
    return torch.zeros(len(ids), 72).scatter(1, ids, weights)


@pytest.mark.parametrize(
    "fields",
    [
        PUBLISHED,
        PUBLISHED | GROUPS,
        PUBLISHED | {"norm_topk_prob": False},
        GROUPS | {"topk_method": "greedy", "routed_scaling_factor": 3.0},
        GROUPS | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0},
    ],
)
@torch.no_grad()
def test_experts_and_weights_match_transformers(tmp_path, kernels, fields):
    torch.manual_seed(0)
    # In 16 bits, many of these would be equal.
    bias = 5 + torch.randn(72) / 20
    if fields["topk_method"] == "noaux_tc":
        oracle = DeepseekV3TopkRouter(transformers.DeepseekV3Config(**EXPERTS | fields))
        oracle.e_score_correction_bias.copy_(bias)
    else:
        oracle = DeepseekV2TopkRouter(transformers.DeepseekV2Config(**EXPERTS | fields))
    oracle.weight.normal_(0, 0.2)
    logits, *expected = oracle(torch.randn(300, 64))
    router = load_router(tmp_path, fields, bias, kernels)
    torch.testing.assert_close(by_expert(*select(router, logits)), by_expert(*expected))


@pytest.mark.parametrize(("top_k", "expected"), [(2, [1.5, 0.5]), (1, [1.2])])
def test_softmax_weights_are_renormalized_then_scaled_unless_there_is_one(tmp_path, kernels, top_k, expected):
    fields = {"norm_topk_prob": True, "routed_scaling_factor": 2, "num_experts_per_tok": top_k}
    logits = torch.tensor([[0.6, 0.2] + [0.2 / 70] * 70]).log()
    weights, _ = select(load_router(tmp_path, fields, torch.zeros(72), kernels), logits)
    assert weights[0].tolist() == pytest.approx(expected)


def test_a_tokens_weights_have_the_same_bits_in_any_batch(tmp_path, cpu_kernels):
    torch.manual_seed(0)
    router = load_router(tmp_path, PUBLISHED, torch.randn(72) / 20, cpu_kernels)
    # Two ways of computing a sigmoid differ most often where it is small.
    logits = torch.randn(300, 72) - 3
    alone = torch.cat([select(router, row[None])[0] for row in logits])
    assert torch.equal(select(router, logits)[0], alone)


def test_weights_are_finite_where_every_sigmoid_underflows(tmp_path, kernels):
    router = load_router(tmp_path, PUBLISHED, torch.zeros(72), kernels)
    assert select(router, torch.full((1, 72), -200.0))[0].isfinite().all()


@pytest.mark.parametrize("fields", [PUBLISHED | GROUPS, {"topk_method": "greedy"}])
def test_logits_that_are_not_finite_choose_real_experts_and_spoil_only_their_token(tmp_path, kernels, fields):
    router = load_router(tmp_path, fields, torch.zeros(72), kernels)
    logits = torch.randn(4, 72) * torch.tensor([[1], [torch.nan], [torch.inf], [1]])
    weights, ids = select(router, logits)
    assert 0 <= ids.min() <= ids.max() < 72
    assert weights[1].isnan().all()
    torch.testing.assert_close(weights[::3], select(router, logits[::3])[0])


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"scoring_func": "tanh"}, "scoring_func = 'tanh'; supported: softmax, sigmoid"),
        ({"n_group": 5}, "72 experts cannot form 5 groups"),
        ({"n_group": None}, "language_config.n_group must be a whole number"),
        ({"n_group": 18}, "cannot choose 6 of 4 experts"),
    ],
)
def test_routing_that_cannot_work_is_refused_by_name(tmp_path, changes, problem):
    with pytest.raises(StartupError, match=problem):
        load_router(tmp_path, PUBLISHED | changes, torch.zeros(72), ReferenceKernels())
