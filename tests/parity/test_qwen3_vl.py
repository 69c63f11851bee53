"""What Qwen3-VL and GLM-OCR need beyond their parity cases: image sizes, config spellings and refusals."""

import json
import pkgutil
import shutil
from types import SimpleNamespace

import pytest
import torch

from support import glm_ocr, image_files, quantizing, qwen3_vl
from support.cases import CASES
from support.engines import preempting
from support.in_process import Stages
from triptych.client import image, message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.settings import DECODER, Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.planning.inspection import inspect
from triptych.models.planning.memory_plan import host_plan
from triptych.models.registry import open_family

IMAGE = image_files.noise(0, (150, 90))


def ask(stages, *images, max_tokens=6):
    turn = message("user", *map(image, images), "Why?")
    return stages.chat([turn], max_tokens, logprobs=1, ignore_eos=True)


def assert_matches(stages, oracle, images=(IMAGE,)):
    [result] = stages.run([ask(stages, *images)])
    expected, _ = oracle.logprobs("Why?", images, result.tokens)
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "glm_ocr"])
def test_an_image_of_several_tower_chunks_as_transformers_resaves_the_model(
    folders, cpu_kernels, tmp_path, name
):
    oracle = CASES[name].oracle(shutil.copytree(folders[name], tmp_path, dirs_exist_ok=True))
    oracle.model.save_pretrained(tmp_path, save_original_format=False)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())["vision_config"]
    assert_matches(Stages(tmp_path, cpu_kernels), oracle, [image_files.noise(1, (300, 460))])


def test_deepstack_features_reach_neither_a_later_step_nor_another_request(folders, cpu_kernels):
    stages = Stages(folders["qwen3_vl"], cpu_kernels)
    requests = [ask(stages, IMAGE), ask(stages, max_tokens=20), ask(stages, image_files.noise(1, (60, 120)))]
    text_alone = stages.run(requests[1:2])[0]
    engine = stages.engine(max_num_batched_tokens=9)
    together = stages.run(requests, engine, before_step=preempting(engine, every=4))
    assert engine.scheduler.num_preemptions
    assert together[1].logprobs == text_alone.logprobs
    assert [each.logprobs for each in together] == [stages.run([each])[0].logprobs for each in requests]


def test_an_image_that_outgrows_the_cache_is_refused_with_what_would_help(folders):
    stages = Stages(folders["qwen3_vl"], ReferenceKernels())
    engine = stages.engine(num_blocks=1)
    with pytest.raises(InvalidRequest, match=r"cache-memory-bytes allows .* images take 400, .* max_pixels"):
        stages.run([ask(stages, image_files.noise(0, (640, 640)))], engine)


def test_glm_ocrs_prediction_layer_is_not_in_the_plan(folders):
    settings = Settings(str(folders["glm_ocr"]), device="cpu")
    family = open_family(settings)
    shapes = inspect(family, DECODER).shapes
    loaded_bytes = sum(family.checkpoint.tensors[name].nbytes for name in shapes)
    assert host_plan(DECODER, family, settings)["weights"] == loaded_bytes


def test_glm_ocr_with_rotary_on_part_of_a_head(tmp_path, cpu_kernels):
    rope = glm_ocr.TEXT["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
    glm_ocr.save(tmp_path, rope_parameters=rope)
    assert_matches(Stages(tmp_path, cpu_kernels), glm_ocr.GlmOcrOracle(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), [("qwen3_vl", "nf4"), ("glm_ocr", "awq")])
def test_quantized_weights(folders, cpu_kernels, tmp_path, name, method):
    packed, plain = quantizing.quantize(folders[name], tmp_path, method)
    assert_matches(Stages(packed, cpu_kernels), CASES[name].oracle(plain))


def with_published_processor(folders, tmp_path, name, **settings):
    shutil.copy(folders[name] / "config.json", tmp_path)
    published = {"qwen3_vl": qwen3_vl, "glm_ocr": glm_ocr}[name].PREPROCESSOR
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(published))
    return open_family(Settings(str(tmp_path), **settings), weights=False)


def layout_item(family, size, overrides, low_detail=False):
    processor = family.load_processor("image")
    options = processor.resolve_options(overrides, low_detail=low_detail, num_attachments=1)
    [item] = processor.layout(SimpleNamespace(width=size[0], height=size[1], cache_key=str), options).items
    return item


@pytest.mark.parametrize("name", ["qwen3_vl", "glm_ocr"])
def test_images_are_sized_as_transformers_sizes_them(folders, tmp_path, name):
    family = with_published_processor(folders, tmp_path, name)
    theirs = type(CASES[name].oracle(folders[name]).image_processor).from_pretrained(tmp_path)
    limits = {"shortest_edge": 200_000, "longest_edge": 700_000}
    spellings = [{"size": limits}, {"min_pixels": 200_000, "max_pixels": 700_000}]
    for width, height in [(1, 1), (20, 90), (150, 90), (1000, 1000), (4032, 3024), (9000, 7000), (4000, 21)]:
        expected = theirs.get_number_of_image_patches(height, width, {})
        assert 4 * layout_item(family, (width, height), {}).num_tokens == expected
        expected = theirs.get_number_of_image_patches(height, width, {"size": limits})
        for overrides in spellings:
            assert 4 * layout_item(family, (width, height), overrides).num_tokens == expected
    assert 230 < layout_item(family, (4032, 3024), {}, low_detail=True).num_tokens <= 256


@pytest.mark.parametrize("name", ["qwen3_vl", "glm_ocr"])
def test_the_plan_and_the_photo_costs_count_pixels_as_the_processor_does(folders, tmp_path, name):
    family = with_published_processor(folders, tmp_path, name)
    estimate = pkgutil.resolve_name(family.modalities["image"].photo_costs)
    for cost in estimate(family.checkpoint):
        overrides = dict(cost.mm_processor_kwargs)
        limited = with_published_processor(folders, tmp_path, name, mm_processor_kwargs=overrides)
        assert estimate(limited.checkpoint)[0].flops == cost.flops
        num_patches = 4 * layout_item(limited, (9000, 9000), overrides).num_tokens
        assert 0.9 < num_patches / limited.towers[0].max_sequence_length <= 1


def test_glm_ocrs_image_token_cannot_be_typed_and_either_end_token_stops(folders):
    stages = Stages(folders["glm_ocr"], ReferenceKernels())
    token_id = stages.tokenizer.vocabulary.token_id
    request = stages.chat([message("user", "<|image|>", image(IMAGE))], 1)
    assert request.prompt.token_ids.count(token_id("<|image|>")) == request.prompt.spans[0].length
    assert request.sampling.stop_token_ids == {token_id("<|endoftext|>"), token_id("<|user|>")}


def test_glm_ocrs_prediction_layer_is_expected_but_a_further_layer_is_not(folders):
    def unexpected(**text_config):
        settings = Settings(str(folders["glm_ocr"]), hf_overrides={"text_config": text_config})
        return inspect(open_family(settings)).unexpected

    assert not unexpected()
    assert unexpected(num_hidden_layers=1)


@pytest.mark.parametrize(
    ("section", "changes", "problem"),
    [
        ("vision_config", {"deepstack_visual_indexes": [2, 0]}, "rising list of layers below 4"),
        ("vision_config", {"deepstack_visual_indexes": [0, 4]}, "rising list of layers below 4"),
        ("vision_config", {"deepstack_visual_indexes": [0, 1, 2, 3]}, "3 layers cannot take 4"),
        ("vision_config", {"num_position_embeddings": 50}, "must be a square"),
        ("text_config", {"norm_topk_prob": False}, "norm_topk_prob must be true"),
        ("text_config", {"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved must be true"),
        ("text_config", {"rope_scaling": {"mrope_section": [4, 4, 5]}}, "must add up to 12"),
    ],
)
def test_a_bad_config_is_refused_from_headers(folders, section, changes, problem):
    settings = Settings(str(folders["qwen3_vl_moe"]), hf_overrides={section: changes})
    with pytest.raises(StartupError, match=problem):
        inspect(open_family(settings, weights=False))
