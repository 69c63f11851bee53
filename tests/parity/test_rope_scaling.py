"""YaRN against transformers, and the flags and overrides that scale a model's RoPE."""

import json
import shutil

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from support import deepseek, families, image_files, qwen3_moe
from support.cases import CASES
from support.in_process import Stages
from support.models import edit_json
from support.published import PUBLISHED
from triptych.client import image, message
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.models.layers.rotary import position_table
from triptych.models.registry import open_family

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
SHORT_YARN = YARN | {"original_max_position_embeddings": 64}
IMAGE = image_files.noise(0, (150, 90))


def open_published(folder, name, changes=None, **settings):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name][0] | (changes or {})))
    return open_family(Settings(str(folder), **settings), weights=False)


def assert_matches(stages, oracle, images):
    request = stages.chat([message("user", *map(image, images), "Why?")], 6, logprobs=1, ignore_eos=True)
    [result] = stages.run([request], stages.engine(max_num_batched_tokens=17))
    expected, _ = oracle.logprobs("Why?", images, result.tokens)
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        {"type": "yarn", "factor": 2},
        YARN | {"factor": None},
        YARN | {"attention_factor": 0.8},
        YARN | {"beta_fast": 8, "beta_slow": 2},
        YARN | {"beta_fast": 4, "beta_slow": 4, "truncate": False},
        YARN | {"truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
        YARN | {"mscale": 0.7},
        SHORT_YARN,
    ],
)
def test_yarns_table_is_transformers(tmp_path, scaling):
    [rope] = open_published(tmp_path, "Qwen3-8B", {"rope_scaling": scaling}).language_model.ropes
    positions = torch.tensor([0, 1, 77, 900, 16385])
    oracle = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path))
    expected = torch.cat([each[0, :, :64] for each in oracle(torch.ones(1), positions[None])], dim=1)
    # An angle's error grows with its position.
    errors = (position_table(rope, 16386)[positions] - expected).abs().amax(1)
    assert (errors <= 1e-6 + 2e-7 * positions).all()


@pytest.mark.parametrize(
    ("name", "field"),
    [("qwen2_5", "rope_scaling"), ("qwen3_vl", "rope_scaling"), ("qwen3_5", "rope_parameters")],
)
def test_the_flag_keeps_mrope_and_partial_rotary(folders, cpu_kernels, tmp_path, name, field):
    config = json.loads((folders[name] / "config.json").read_text())
    rope = config.get("text_config", config)[field]
    rope.pop("type", None)
    rope.update(SHORT_YARN)
    shutil.copytree(folders[name], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **config)
    stages = Stages(folders[name], cpu_kernels, rope_scaling=SHORT_YARN)
    assert_matches(stages, CASES[name].oracle(tmp_path), [IMAGE])


def test_deepseek_scales_its_softmax(cpu_kernels, tmp_path):
    deepseek.save(tmp_path, rope_scaling=SHORT_YARN | {"mscale": 1.0, "mscale_all_dim": 2.0})
    assert_matches(Stages(tmp_path, cpu_kernels), deepseek.DeepseekOracle(tmp_path), [IMAGE])


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_a_prompt_may_be_longer_than_the_checkpoints_context(cpu_kernels, tmp_path, model_impl):
    scaling = {"rope_type": "yarn", "factor": 4.0}
    config = transformers.Qwen3Config(**families.TEXT | {"max_position_embeddings": 16, "head_dim": 16})
    families.save_random(transformers.Qwen3ForCausalLM, config, tmp_path)
    families.save_tokenizer(tmp_path, [], "none")
    stages = Stages(tmp_path, cpu_kernels, rope_scaling=scaling, rope_theta=50.0, model_impl=model_impl)
    edit_json(tmp_path / "config.json", rope_parameters=scaling | {"rope_theta": 50.0})
    assert stages.family.context_length == 64
    assert_matches(stages, qwen3_moe.TextOracle(tmp_path), [])


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": YARN},
        {"hf_overrides": {"rope_scaling": YARN}},
        {"hf_overrides": {"rope_parameters": YARN}},
        {"hf_overrides": {"text_config": {"rope_scaling": YARN}}},
        {"hf_overrides": {"text_config": {"rope_parameters": YARN}}},
        {"hf_overrides": {"text_config": {"rope_parameters": YARN | {"factor": 2}}}, "rope_scaling": YARN},
    ],
)
@pytest.mark.parametrize("name", ["Qwen3-8B", "Qwen2.5-VL-3B", "Qwen3-VL-2B"])
@pytest.mark.parametrize("is_resaved", [False, True])
def test_every_spelling_of_an_override_is_the_same(tmp_path, name, settings, is_resaved):
    plain = open_published(tmp_path, name)
    if is_resaved:
        transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    scaled = open_family(Settings(str(tmp_path), **settings), weights=False)
    [before], [after] = plain.language_model.ropes, scaled.language_model.ropes
    assert after.parameters.items() >= (YARN | {"rope_theta": before.parameters["rope_theta"]}).items()
    assert scaled.language_model.hidden_size == plain.language_model.hidden_size
    assert after.parameters.get("mrope_section") == before.parameters.get("mrope_section")
    assert scaled.context_length == max(131072, plain.context_length)


@pytest.mark.parametrize(
    ("name", "changes", "settings", "context_length"),
    [
        ("Qwen3-8B", {"rope_scaling": YARN}, {}, 131072),
        ("Qwen3-8B", {"rope_scaling": YARN}, {"rope_scaling": {"factor": 2}}, 65536),
        ("Qwen3-8B", {"rope_scaling": YARN}, {"hf_overrides": {"rope_scaling": None}}, 40960),
        ("Qwen3-8B", {"rope_scaling": {"type": "linear", "factor": 2}}, {}, 40960),
        ("Qwen3-8B", {"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_theta": 5e6}, 40960),
        ("Qwen3-8B", {}, {"rope_scaling": {"type": "linear", "factor": 2}}, 81920),
        ("Qwen3-8B", {}, {"rope_scaling": YARN, "hf_overrides": {"max_position_embeddings": 10**6}}, 10**6),
        ("gemma-3-4b", {}, {"rope_scaling": {"rope_type": "linear", "factor": 8}}, 131072),
    ],
)
def test_the_context_that_scaling_allows(tmp_path, name, changes, settings, context_length):
    assert open_published(tmp_path, name, changes, **settings).context_length == context_length


@pytest.mark.parametrize("is_resaved", [False, True])
def test_gemmas_windowed_layers_keep_their_rope(tmp_path, is_resaved):
    open_published(tmp_path, "gemma-3-4b")
    if is_resaved:
        transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    settings = Settings(str(tmp_path), rope_scaling=YARN, rope_theta=5e6)
    windowed, full = open_family(settings, weights=False).language_model.ropes
    assert {"rope_type": "default"} | windowed.parameters == {"rope_type": "default", "rope_theta": 10_000}
    assert full.parameters == YARN | {"rope_theta": 5e6}


def test_replicas_with_other_rope_flags_have_other_fingerprints(folders):
    variants = [{}, {"rope_scaling": YARN}, {"rope_scaling": SHORT_YARN}, {"rope_theta": 7.0}]
    families_ = [open_family(Settings(str(folders["qwen2"]), **each)) for each in variants]
    assert len({family.fingerprint for family in families_}) == len(variants)


@pytest.mark.parametrize(
    ("name", "settings", "problem"),
    [
        ("Qwen3-8B", {"rope_scaling": {"factor": 4}}, "needs a rope_type"),
        ("Qwen3-8B", {"rope_scaling": {"rope_type": "yarn"}}, "a factor of 1 or more, not None"),
        ("Qwen3-8B", {"rope_scaling": YARN | {"factor": 0.5}}, "a factor of 1 or more"),
        ("Qwen3-8B", {"rope_scaling": YARN | {"beta_fast": "32"}}, "beta_fast must be a number"),
        ("Qwen3-8B", {"rope_scaling": YARN | {"factor": 1e6}}, "the most is 16,777,216"),
        ("Qwen3-8B", {"hf_overrides": {"rope_scaling": "yarn"}}, "must be a JSON object"),
        ("Qwen3-8B", {"hf_overrides": {"rope_theta": "big"}}, "must be a number above 1"),
        ("Qwen3-8B", {"rope_scaling": {"full_attention": YARN}}, "one rope for all its layers"),
        ("whisper-tiny", {"rope_scaling": YARN}, "no rotary embedding"),
    ],
)
def test_bad_scaling_is_refused_by_name(tmp_path, name, settings, problem):
    with pytest.raises(StartupError, match=problem):
        open_published(tmp_path, name, **settings)


def test_gemma_4s_proportional_rope_cannot_be_replaced(folders):
    with pytest.raises(StartupError, match="proportional"):
        open_family(Settings(str(folders["gemma4_a4b"]), rope_scaling=YARN))
