"""What Qwen3.5 needs beyond its parity cases: text models, formats, published sizes and refusals."""

import copy
import json
import math
import shutil

import pytest
import torch
import transformers

from support import quantizing, qwen3_5, qwen3_vl
from support.in_process import Stages
from support.published_qwen3_5 import PUBLISHED_QWEN3_5
from triptych.client import message
from triptych.core.errors import StartupError
from triptych.core.settings import DECODER, Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.planning.inspection import inspect
from triptych.models.planning.memory_plan import host_plan
from triptych.models.registry import open_family


def ask(stages):
    return stages.chat([message("user", "Why is the sky blue?")], 6, logprobs=1, ignore_eos=True)


def assert_matches(stages, folder):
    """Compares an answer to text with that of transformers' language model in `folder`."""
    request = ask(stages)
    [result] = stages.run([request])
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    with torch.no_grad():
        logits = model(torch.tensor([[*request.prompt.token_ids, *result.tokens[:-1]]])).logits
    expected = logits[0, -len(result.tokens) :].log_softmax(1)
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_text_model_with_the_old_rope_fields(tmp_path, cpu_kernels, model_type):
    rope = {"rope_parameters": None, "rope_theta": 50, "partial_rotary_factor": 0.5}
    qwen3_5.save(tmp_path, model_type, attention_bias=True, **rope)
    assert_matches(Stages(tmp_path, cpu_kernels), tmp_path)


def test_as_transformers_resaves_the_model(folders, cpu_kernels, tmp_path):
    shutil.copytree(folders["qwen3_5_moe"], tmp_path, dirs_exist_ok=True)
    qwen3_vl.Qwen3VLOracle(tmp_path).model.save_pretrained(tmp_path)
    stages = Stages(tmp_path, cpu_kernels)
    assert "layer_types" in json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert_matches(stages, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["awq", "fp8-blocks", "nf4"])
def test_quantized_projections_stay_packed(folders, cpu_kernels, tmp_path, method):
    packed, plain = quantizing.quantize(folders["qwen3_5"], tmp_path, method, skip=r"in_proj_[ab]|mtp|visual")
    stages = Stages(packed, cpu_kernels)
    assert_matches(stages, plain)
    delta_net = stages.model.transformer.layers[0].mixer
    for layer in (delta_net.in_proj_qkv, delta_net.in_proj_z, delta_net.out_proj):
        assert layer.weight.nbytes < 1.3 * layer.out_features * layer.in_features


def test_a_turn_ends_at_im_end_though_the_config_names_only_endoftext(folders):
    stages = Stages(folders["qwen3_5"], ReferenceKernels())
    token_id = stages.tokenizer.vocabulary.token_id
    request = stages.chat([message("user", "Why?")], 1)
    assert request.sampling.stop_token_ids == {token_id("<|endoftext|>"), token_id("<|im_end|>")}


def test_the_plan_covers_the_layers_buffers(folders, cpu_kernels):
    stages = Stages(folders["qwen3_5"], cpu_kernels)
    stages.run([ask(stages)])
    settings = Settings(str(folders["qwen3_5"]), max_num_seqs=1)
    planned_bytes = host_plan(DECODER, open_family(settings), settings)["activations"]
    widths = [width for _, width in stages.model.transformer.workspace._buffers]
    assert 0.7 < 4 * sum(widths) * settings.token_budget / planned_bytes <= 1


def published_tensors(config):
    """transformers' parameters, and the `mtp` layer that it leaves out."""
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(config))
    )
    shapes = {name: each.shape for name, each in model.named_parameters()}
    full_attention = model.model.language_model.layers[3]
    shapes |= {f"mtp.layers.0.{name}": each.shape for name, each in full_attention.named_parameters()}
    width = config["text_config"]["hidden_size"]
    shapes |= {
        f"mtp.{name}.weight": [width] for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    return shapes | {"mtp.fc.weight": [width, 2 * width]}


def open_published(folder, name, **settings):
    """Opens a checkpoint that has a published size's config and headers, and no data."""
    config, _ = PUBLISHED_QWEN3_5[name]
    with torch.device("meta"):
        shapes = published_tensors(config)
    headers = {
        name: {"dtype": "BF16", "shape": shape, "data_offsets": [0, 0]} for name, shape in shapes.items()
    }
    header = json.dumps(headers).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (folder / "config.json").write_text(json.dumps(config))
    return open_family(Settings(str(folder), **settings), weights=False)


@pytest.mark.parametrize(
    "name",
    [name if "0.8B" in name else pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED_QWEN3_5],
)
def test_a_published_size_has_every_tensor_and_its_exact_number_of_parameters(tmp_path, name):
    family = open_published(tmp_path, name)
    findings = inspect(family)
    assert (findings.problems, findings.unexpected) == ([], [])
    unused = [each.numel for name, each in family.checkpoint.tensors.items() if name.startswith("mtp.")]
    assert sum(map(math.prod, findings.shapes.values())) + sum(unused) == PUBLISHED_QWEN3_5[name][1]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"attn_output_gate": False}, "attn_output_gate = False; supported: True"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'; supported: 'swish'"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"layer_types": ["linear_attention"] * 4}, "full_attention for at least one"),
        ({"layer_types": ["sliding_attention", "full_attention"] * 2}, "layer_types must be"),
        ({"layer_types": ["full_attention"]}, "for 4 layers"),
        ({"linear_num_key_heads": 3}, "3 key heads do not divide 4 value heads"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim must be a whole number"),
        ({"linear_key_head_dim": 8}, "text_config.linear_key_head_dim = 8"),
        ({"rope_parameters": {"partial_rotary_factor": 2}}, "even part of a head of 48"),
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved must be true"),
        ({"rope_parameters": {"mrope_section": [4, 4, 4]}}, "must add up to 6"),
    ],
)
def test_a_bad_config_is_refused_from_headers(folders, changes, problem):
    def check():
        settings = Settings(str(folders["qwen3_5"]), hf_overrides={"text_config": changes})
        family = open_family(settings, weights=False)
        inspect(family).require_none(family)

    with pytest.raises(StartupError, match=problem):
        check()
