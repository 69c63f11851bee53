"""Each published size is read as transformers reads it, and builds from its config and headers alone."""

import copy
import json
import math
import re

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support import deepseek, voxtral
from support.published import PUBLISHED, siglip_400m
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.models.layers.rotary import inverse_frequencies
from triptych.models.planning.inspection import inspect
from triptych.models.registry import open_family
from triptych.models.specs import AttentionSpec, MLASpec, MLPSpec, RouterSpec
from triptych.tokenizer.chat.defaults import SamplingDefaults
from triptych.v1.inference_pb2 import SamplingParams

DEEPSEEK_DEFAULTS = {
    "num_hidden_layers": 30,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "vocab_size": 102400,
}
"""The defaults in the authors' configuration_deepseek.py, which differ from transformers'."""


def open_config(folder, config, **changes):
    (folder / "config.json").write_text(json.dumps(config))
    return open_family(Settings(str(folder), hf_overrides=changes), weights=False)


def transformers_config(config):
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def assert_layers_match(spec, text):
    """Compares a language model's spec with the config as transformers has completed it."""
    head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    window = getattr(text, "sliding_window", None) or 0
    types = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    assert (spec.vocab_size, spec.max_position_embeddings) == (text.vocab_size, text.max_position_embeddings)
    assert [layer.mixer.sliding_window for layer in spec.layers] == [
        window if each == "sliding_attention" else 0 for each in types
    ]
    for layer_type, layer in dict(zip(types, spec.layers, strict=True)).items():
        mixer = layer.mixer
        assert (mixer.num_heads, mixer.num_kv_heads) == (text.num_attention_heads, text.num_key_value_heads)
        assert (mixer.head_dim, layer.mlp_norm.eps) == (head_dim, text.rms_norm_eps)
        assert (mixer.scale or head_dim**-0.5) == getattr(text, "query_pre_attn_scalar", head_dim) ** -0.5

        rope = text.rope_parameters.get(layer_type, text.rope_parameters)
        expected = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
        if rope["rope_type"] != "default":
            by_type = {"layer_type": layer_type} if layer_type in text.rope_parameters else {}
            expected, _ = ROPE_INIT_FUNCTIONS[rope["rope_type"]](text, **by_type)
        inv_freq = inverse_frequencies(layer.rope.parameters, layer.rope.rotary_dim)
        torch.testing.assert_close(inv_freq, expected, rtol=1e-5, atol=0)
        assert list(layer.rope.mrope_section) == rope.get("mrope_section", [])


@pytest.mark.parametrize("name", [name for name in PUBLISHED if not name.startswith(("DeepSeek", "whisper"))])
def test_layers_are_read_as_transformers_reads_them(tmp_path, name):
    config, _ = PUBLISHED[name]
    expected = transformers_config(config)
    spec = open_config(tmp_path, config).language_model
    assert_layers_match(spec, expected.get_text_config())
    assert spec.tie_word_embeddings == expected.tie_word_embeddings


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Qwen2.5-72B", {"use_sliding_window": True, "sliding_window": 4096}),
        ("Qwen2-VL-2B", {"use_sliding_window": True, "max_window_layers": 20}),
        ("Ministral-8B", {"layer_types": ["full_attention", *["sliding_attention"] * 3] * 9}),
    ],
)
def test_only_some_layers_may_have_a_sliding_window(tmp_path, name, changes):
    spec = open_config(tmp_path, PUBLISHED[name][0] | changes).language_model
    assert len({layer.mixer.sliding_window for layer in spec.layers}) == 2
    assert_layers_match(spec, transformers.AutoConfig.from_pretrained(tmp_path).get_text_config())


def test_a_resaved_qwen_vl_that_is_both_flat_and_nested_is_the_same_model(tmp_path):
    config, _ = PUBLISHED["Qwen2.5-VL-3B"]
    flat = config | {
        "rope_scaling": {"type": "default", "rope_type": "default", "mrope_section": [16, 24, 24]}
    }
    nested = flat | {
        "model_type": "qwen2_5_vl_text",
        "sliding_window": None,
        "layer_types": ["full_attention"] * 36,
    }
    del flat["tie_word_embeddings"]
    spec = open_config(tmp_path, flat | {"text_config": nested}).language_model
    assert_layers_match(spec, transformers_config(config).get_text_config())
    assert spec.tie_word_embeddings


@pytest.mark.parametrize(
    ("name", "num_layers", "mixer", "router"),
    [
        ("DeepSeek-VL2-tiny", 12, AttentionSpec(10, 10, 128), RouterSpec("mlp.gate")),
        ("DeepSeek-VL2-small", 27, MLASpec(16, 512, 128, 64, 128), RouterSpec("mlp.gate")),
        (
            "DeepSeek-VL2",
            30,
            MLASpec(32, 512, 128, 64, 128),
            RouterSpec(
                "mlp.gate", "sigmoid", has_correction_bias=True, renormalize=True, routed_scaling_factor=2
            ),
        ),
    ],
)
def test_deepseek_vl2s_sizes_differ_in_attention_and_routing(tmp_path, name, num_layers, mixer, router):
    dense, *with_experts = open_config(tmp_path, PUBLISHED[name][0]).language_model.layers
    assert (type(dense.mlp), dense.mixer) == (MLPSpec, mixer)
    assert [(each.mixer, each.mlp.router) for each in with_experts] == [(mixer, router)] * (num_layers - 1)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Llama-2-7B", {"use_sliding_window": True, "sliding_window": 4096}),
        ("Qwen3-4B", {"max_window_layers": -1}),
        ("Qwen2.5-VL-7B", {"vision_config": {"embed_dim": None}}),
        ("Qwen2-VL-7B", {"vision_config": {"intermediate_size": 0, "window_size": None}}),
        (
            "gemma-3-1b",
            {
                "sliding_window_pattern": None,
                "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 4
                + ["sliding_attention"] * 2,
            },
        ),
        ("Aria", {"text_config": {"moe_intermediate_size": 1664, "intermediate_size": None}}),
        ("DeepSeek-VL2-small", {"language_config": {"n_group": None, "topk_group": 0}}),
    ],
)
def test_a_field_that_the_config_does_not_use_changes_nothing(tmp_path, name, changes):
    config, _ = PUBLISHED[name]
    expected = open_config(tmp_path, config)
    family = open_config(tmp_path, config, **changes)
    assert (family.language_model, family.towers) == (expected.language_model, expected.towers)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"language_config": {"use_mla": True}}, "language_config.kv_lora_rank must be a whole number"),
        ({"global_view_pos": "tail"}, "global_view_pos = 'tail'; supported: head"),
    ],
)
def test_a_field_that_is_used_is_checked(tmp_path, changes, problem):
    with pytest.raises(StartupError, match=problem):
        open_config(tmp_path, PUBLISHED["DeepSeek-VL2-tiny"][0], **changes)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("Llama-3.1-8B", {}, {128001, 128008, 128009}),
        ("DeepSeek-VL2", {"language_config": {"eos_token_id": 1}}, {1}),
        ("DeepSeek-VL2-small", {}, {7}),
    ],
)
def test_without_a_generation_config_the_end_is_the_configs_or_the_tokenizers(
    tmp_path, name, changes, expected
):
    family = open_config(tmp_path, PUBLISHED[name][0], **changes)
    defaults = SamplingDefaults(family.checkpoint.generation_config, 7, family.vocab_size, 100)
    assert defaults.complete(SamplingParams(), num_prompt_tokens=1).stop_token_ids == expected


def test_qwen_vls_nearly_greedy_generation_config_is_taken_as_it_is(tmp_path):
    sampling = {"temperature": 0.01, "top_p": 0.001, "top_k": 1, "repetition_penalty": 1.05}
    saved = sampling | {"do_sample": True, "eos_token_id": [151645, 151643], "min_p": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(saved))
    family = open_config(tmp_path, PUBLISHED["Qwen2-VL-7B"][0])
    defaults = SamplingDefaults(family.checkpoint.generation_config, 7, family.vocab_size, 100)
    params = defaults.complete(SamplingParams(), num_prompt_tokens=1)
    assert {name: getattr(params, name) for name in sampling} == sampling
    assert params.stop_token_ids == {151645, 151643}


@pytest.mark.parametrize(
    "saved",
    [
        {"min_pixels": 3136, "max_pixels": 12845056},
        {"size": {"min_pixels": 3136, "max_pixels": 12845056}},
        {"size": {"shortest_edge": 3136, "longest_edge": 12845056}, "min_pixels": None, "max_pixels": None},
    ],
)
def test_qwen_vls_pixel_limits_are_read_in_each_saved_spelling(tmp_path, saved):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(saved))
    processor = open_config(tmp_path, PUBLISHED["Qwen2.5-VL-7B"][0]).load_processor("image")
    options = processor.resolve_options({}, low_detail=False, num_attachments=1)
    assert options == {"min_pixels": 3136, "max_pixels": 12845056}


def transformers_tensors(config):
    if config["model_type"] == "deepseek_vl_v2":
        return deepseek_tensors(DEEPSEEK_DEFAULTS | config["language_config"])
    parsed = transformers_config(config)
    has_tower = "vision_config" in config or config["model_type"] in ("whisper", "voxtral_realtime")
    suffix = "ForConditionalGeneration" if has_tower else "ForCausalLM"
    model_class = getattr(transformers, re.sub("(Text)?Config", suffix, type(parsed).__name__))
    return dict(model_class(parsed).named_parameters())


def deepseek_tensors(fields):
    language = deepseek.unfuse_experts(deepseek.language_model(fields).state_dict())
    vision = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**siglip_400m(384))).state_dict()
    vision = {re.sub(r"\bhead\.", "attn_pool.", name): each for name, each in vision.items()}
    width = fields["hidden_size"]
    shapes = {"0.weight": (width, 4608), "0.bias": (width,), "2.weight": (width, width), "2.bias": (width,)}
    projector = {f"projector.layers.{name}": torch.empty(shape) for name, shape in shapes.items()}
    projector |= {"image_newline": torch.empty(width), "view_seperator": torch.empty(width)}
    return deepseek.published_names(language, vision, projector)


QUICK = ("Qwen2.5-VL-3B", "gemma-3-4b", "DeepSeek-VL2-tiny", "Aria", "Voxtral-Mini-4B-Realtime")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED]
)
def test_every_tensor_is_asked_for_in_its_shape(tmp_path, name):
    config, num_parameters = PUBLISHED[name]
    with torch.device("meta"):
        header = json.dumps(
            {
                name: {"dtype": "BF16", "shape": each.shape, "data_offsets": [0, 0]}
                for name, each in transformers_tensors(config).items()
            }
        )
        (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode())
        voxtral.write_tekken(tmp_path)
        findings = inspect(family := open_config(tmp_path, config))
    assert (findings.problems, findings.unexpected) == ([], [])
    unused = [each.numel for name, each in family.checkpoint.tensors.items() if name not in findings.shapes]
    assert sum(map(math.prod, findings.shapes.values())) + sum(unused) == num_parameters
