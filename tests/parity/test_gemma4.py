"""Gemma 4 against transformers, on small random weights: what the parity cases of all families leave out."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    Gemma4ImageProcessorPil,
    convert_image_to_patches,
)
from transformers.models.gemma4_unified.feature_extraction_gemma4_unified import (
    Gemma4UnifiedAudioFeatureExtractor,
)

from support import audio_files, gemma4, image_files, quantizing
from support.engines import Request, preempting
from support.in_process import Stages
from triptych.client import audio, image, message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.prompt import Prompt
from triptych.core.sampling import SamplingParams
from triptych.core.settings import Settings
from triptych.decoder.scheduling.request import OutputKind, PromptOutput
from triptych.models.planning.inspection import inspect
from triptych.models.registry import open_family

IMAGES = [image_files.noise(0, (150, 90)), image_files.noise(1, (60, 120))]
QUESTION = "Why is this so? " * 4
NUM_TOKENS = 24
SIZES = ["gemma4_e2b", "gemma4_a4b", "gemma4_unified"]


def ask(stages, text=QUESTION, images=IMAGES, detail="auto"):
    turn = message("user", *(image(each, detail=detail) for each in images), text)
    return stages.chat([turn], NUM_TOKENS, logprobs=1, ignore_eos=True)


def assert_matches(result, folder, text=QUESTION, images=IMAGES, **options):
    expected, _ = gemma4.Gemma4Oracle(folder).logprobs(text, images, result.tokens, **options)
    assert result.tokens == expected.argmax(dim=1).tolist()
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(dim=1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", SIZES)
def test_chunks_and_preemption_change_no_bit_of_transformers_answer(folders, cpu_kernels, name):
    stages = Stages(folders[name], cpu_kernels)
    requests = [ask(stages), ask(stages, "Hello", []), ask(stages, "And?", IMAGES[1:])]
    alone = [stages.run([request])[0] for request in requests]
    assert_matches(alone[0], folders[name])
    assert len(set(alone[0].tokens)) > 4
    engine = stages.engine(max_num_batched_tokens=37)
    together = stages.run(requests, engine, before_step=preempting(engine, every=7))
    assert engine.scheduler.num_preemptions >= 2
    assert [result.logprobs for result in together] == [result.logprobs for result in alone]


def test_only_sampled_tokens_pass_the_layers_that_write_no_cache(folders, cpu_kernels, monkeypatch):
    stages = Stages(folders["gemma4_e2b"], cpu_kernels)
    last_layer = stages.model.transformer.layers[-1]
    batch_sizes = set()

    def forward(hidden_states, *others, forward=last_layer.forward):
        batch_sizes.add(len(hidden_states))
        forward(hidden_states, *others)

    monkeypatch.setattr(last_layer, "forward", forward)
    stages.run([ask(stages, images=[])], stages.engine(max_num_batched_tokens=50))
    assert batch_sizes == {1}


def test_scored_tokens_pass_every_layer(folders, cpu_kernels):
    prompt = Prompt(tuple(range(40, 90)))
    request = Request(prompt, SamplingParams(1), prompt_output=PromptOutput(OutputKind.SCORE, range(49)))
    [result] = Stages(folders["gemma4_e2b"], cpu_kernels).run([request])
    logits = gemma4.Gemma4Oracle(folders["gemma4_e2b"]).logits(torch.tensor([prompt.token_ids]), {})
    expected = logits[0].log_softmax(dim=1)[range(49), prompt.token_ids[1:]]
    assert result.prompt_logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def test_bidirectional_images_with_shared_caches(tmp_path, cpu_kernels):
    stages = Stages(gemma4.save_e2b(tmp_path, use_bidirectional_attention="vision"), cpu_kernels)
    assert_matches(stages.run([ask(stages)])[0], tmp_path)


def test_the_per_layer_table_stays_in_its_file(folders, cpu_kernels):
    table = Stages(folders["gemma4_e2b"], cpu_kernels).model._per_layer._table
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= table.data_ptr() < end:
            assert line.endswith("model.safetensors")
            return
    pytest.fail("the table is in no mapping")


@torch.no_grad()
def test_the_unified_model_takes_clips_around_an_image(folders, cpu_kernels):
    clips = [audio_files.warble(0, 1.03), audio_files.warble(1, 0.001)]
    first, second = (audio(audio_files.saved(clip)) for clip in clips)
    stages = Stages(folders["gemma4_unified"], cpu_kernels)
    request = stages.chat([message("user", first, image(IMAGES[0]), second, "Why?")], 1, logprobs=1)
    [result] = stages.run([request], stages.engine(max_num_batched_tokens=11))

    oracle = gemma4.Gemma4Oracle(folders["gemma4_unified"])
    [image_text], inputs = oracle.image_inputs([image_files.noise_image(0, (150, 90))])
    inputs |= Gemma4UnifiedAudioFeatureExtractor()(clips, return_tensors="pt")
    first, second = (
        f"<|audio>{'<|audio|>' * int(mask.sum())}<audio|>" for mask in inputs["input_features_mask"]
    )
    prompt = oracle.prompt("Why?", [first, image_text, second])
    assert list(request.prompt.token_ids) == prompt
    expected = oracle.logits(torch.tensor([prompt]), inputs)[0, -1].log_softmax(dim=0)
    assert result.logprobs == pytest.approx([expected.max().item()], abs=2e-4)


def test_a_larger_token_budget_and_low_detail(folders, cpu_kernels):
    folder = folders["gemma4_a4b"]
    stages = Stages(folder, cpu_kernels, mm_processor_kwargs={"max_soft_tokens": 140})
    requests = [ask(stages, "Why?", IMAGES[:1], detail) for detail in ("auto", "low")]
    assert [request.prompt.spans[0].length for request in requests] == [135, 60]
    large, low = stages.run(requests)
    assert_matches(large, folder, "Why?", IMAGES[:1], max_soft_tokens=140)
    assert_matches(low, folder, "Why?", IMAGES[:1])


@pytest.mark.parametrize("size", [(1, 1), (4000, 2), (3, 900), (333, 170)])
@pytest.mark.parametrize("budget", [70, 1120])
@pytest.mark.parametrize("saved", [{}, {"do_normalize": True, "image_mean": [0.1, 0.2, 0.3], "resample": 2}])
def test_pixels_are_transformers(folders, tmp_path, size, budget, saved):
    shutil.copy(folders["gemma4_a4b"] / "config.json", tmp_path)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": saved}))
    processor = open_family(Settings(str(tmp_path)), weights=False).load_processor("image")
    pixels = image_files.noise_image(0, size)
    attachment = SimpleNamespace(width=size[0], height=size[1], decode=pixels.copy, cache_key=str)
    [item] = processor.layout(attachment, {"max_soft_tokens": budget}).items
    patches = convert_image_to_patches(item.preprocess()["pixel_values"][0], 4)
    expected = Gemma4ImageProcessorPil(**gemma4.PATCHES | saved)([pixels], max_soft_tokens=budget)
    assert [item.num_tokens] == list(expected["num_soft_tokens_per_image"])
    np.testing.assert_allclose(patches, expected["pixel_values"][0][: len(patches)], atol=1e-6)


@pytest.mark.parametrize("options", [{"max_soft_tokens": 100}, {"max_soft_tokens": 70.0}, {"patch_size": 2}])
def test_a_request_may_set_only_a_trained_budget(folders, cpu_kernels, options):
    stages = Stages(folders["gemma4_a4b"], cpu_kernels)
    with pytest.raises(InvalidRequest, match=f"cannot use {min(options)}"):
        stages.tokenizer.served.chat.prompt_builder.mm_processor.parse_overrides(json.dumps(options))


@pytest.mark.parametrize("name", SIZES)
def test_a_checkpoint_as_transformers_saves_it_today_is_the_same_model(folders, tmp_path, name):
    shutil.copytree(folders[name], tmp_path, dirs_exist_ok=True)
    gemma4.Gemma4Oracle(tmp_path).model.save_pretrained(tmp_path, save_original_format=False)
    assert "per_layer_config" in json.loads((tmp_path / "config.json").read_text())["text_config"]
    resaved, published = (open_family(Settings(str(folder))) for folder in (tmp_path, folders[name]))
    assert (resaved.language_model, resaved.modalities) == (published.language_model, published.modalities)
    assert inspect(resaved) == inspect(published)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_the_text_only_model(tmp_path, cpu_kernels, prefix):
    gemma4.save_text(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tensors = load_file(tmp_path / "model.safetensors")
    renamed = {re.sub(r"^model\.(language_model\.)?", prefix, name): each for name, each in tensors.items()}
    save_file(renamed, tmp_path / "renamed")
    (tmp_path / "renamed").replace(tmp_path / "model.safetensors")
    stages = Stages(tmp_path, cpu_kernels)
    request = stages.chat([message("user", QUESTION)], NUM_TOKENS, ignore_eos=True)
    prompt = torch.tensor([request.prompt.token_ids])
    output = model.generate(prompt, max_new_tokens=NUM_TOKENS, do_sample=False, eos_token_id=None)
    assert stages.tokens([request]) == [output[0, prompt.shape[1] :].tolist()]


@pytest.mark.parametrize("method", ["nf4", "fp8"])
def test_quantized_layers(folders, cpu_kernels, tmp_path, method):
    packed, plain = quantizing.quantize(folders["gemma4_e2b"], tmp_path, method)
    stages = Stages(packed, cpu_kernels)
    assert any(".q_proj.linear.weight" in name for name in stages.family.checkpoint.tensors)
    assert_matches(stages.run([ask(stages)])[0], plain)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"model_type": "gemma4_assistant"}, "is a draft model"),
        ({"text_config": {"use_bidirectional_attention": "all"}}, "only a model with 'vision' or null"),
        ({"text_config": {"num_kv_shared_layers": 6}}, "leaves no full_attention layer"),
        ({"text_config": {"enable_moe_block": True}}, "needs num_experts"),
        ({"text_config": {"per_layer_config": {"01": {"sliding_window": 4}}}}, "sets sliding_window"),
        ({"text_config": {"per_layer_config": {"06": {"head_dim": 32}}}}, "whose heads differ"),
        ({"text_config": {"vocab_size_per_layer_input": 8}}, "at most vocab_size_per_layer_input"),
        ({"text_config": {"rope_scaling": {"rope_type": "linear", "factor": 2}}}, "proportional rope"),
        ({"vision_config": {"patch_size": 16}}, "patch_size is 4; this model needs 16"),
        ({"vision_config": {"position_embedding_size": 64}}, "must be at least 3360"),
        ({"vision_config": {"rope_parameters": {"rope_type": "linear"}}}, "supported: axial"),
    ],
)
def test_a_config_that_would_give_wrong_answers_is_refused(folders, changes, problem):
    with pytest.raises(StartupError, match=problem):
        inspect(open_family(Settings(str(folders["gemma4_e2b"]), hf_overrides=changes), weights=False))


def test_a_budget_that_the_server_cannot_use_is_refused_at_check(folders):
    with pytest.raises(StartupError, match=r"--mm-processor-kwargs: .* one of 70, 140, 280, 560, 1120"):
        open_family(Settings(str(folders["gemma4_e2b"]), mm_processor_kwargs={"max_soft_tokens": 256}))
