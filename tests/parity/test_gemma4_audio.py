"""Gemma 4's audio tower and its processor against transformers, on small random weights."""

import json
import shutil

import pytest
import torch
from transformers.models.gemma4.feature_extraction_gemma4 import Gemma4AudioFeatureExtractor

from support import audio_files, gemma4, image_files
from support.in_process import Stages
from triptych.client import audio, image, message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.settings import Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.registry import open_family


@pytest.fixture(scope="module")
def folder(folders):
    return folders["gemma4_e2b"]


@pytest.fixture(scope="module")
def oracle(folder):
    return gemma4.Gemma4Oracle(folder)


@pytest.fixture(scope="module")
def stages(folder, cpu_kernels):
    return Stages(folder, cpu_kernels)


def clip_of(num_samples, seed=0):
    return audio_files.warble(seed, num_samples / 16_000 + 0.01)[:num_samples]


def item_of(stages, clip):
    return stages.chat([message("user", audio(audio_files.saved(clip)))], 1).media[0]


@torch.no_grad()
def expected_embeddings(oracle, clips):
    """Encodes the clips as one padded batch, and returns each one's embeddings."""
    inputs = Gemma4AudioFeatureExtractor()(clips, return_tensors="pt")
    output = oracle.model.model.get_audio_features(**inputs, return_dict=True)
    return [
        each[mask] for each, mask in zip(output.pooler_output, output.attention_mask, strict=True)
    ], inputs


# One frame; either side of a second token; a few tokens; several chunks of the convolutions; the longest.
@pytest.mark.parametrize(
    "num_samples", [161, 800, 801, 5000, 70_001, pytest.param(480_000, marks=pytest.mark.slow)]
)
def test_embeddings_match(stages, oracle, num_samples):
    clip = clip_of(num_samples)
    item = item_of(stages, clip)
    [expected], _ = expected_embeddings(oracle, [clip])
    assert item.num_tokens == len(expected)
    assert item.num_input_bytes == item.preprocess()["input_features"].nbytes
    torch.testing.assert_close(stages.embeddings(item), expected, atol=2e-4, rtol=0)


def test_a_conversation_with_a_picture_and_audio(stages, oracle):
    clips = [clip_of(17_000), clip_of(6000, seed=1)]
    first, second = (audio(audio_files.saved(clip)) for clip in clips)
    turns = [
        message("user", image(image_files.noise(0, (150, 90))), first, "Why?"),
        message("assistant", "So."),
        message("user", second, "And?"),
    ]
    request = stages.chat(turns, 1, logprobs=1)
    [result] = stages.run([request], stages.engine(max_num_batched_tokens=11))

    [image_text], inputs = oracle.image_inputs([image_files.noise_image(0, (150, 90))])
    embeddings, audio_inputs = expected_embeddings(oracle, clips)
    first, second = (f"<|audio>{'<|audio|>' * len(each)}<audio|>" for each in embeddings)
    prompt = oracle.prompt("Why?", [image_text, first]) + oracle.tokenizer.encode("So.<turn|>\n")
    prompt += oracle.prompt("And?", [second])
    assert list(request.prompt.token_ids) == prompt
    expected = oracle.logits(torch.tensor([prompt]), inputs | dict(audio_inputs))[0, -1].log_softmax(dim=0)
    assert result.logprobs == pytest.approx([expected.max().item()], abs=2e-4)


@pytest.mark.parametrize(("num_samples", "problem"), [(160, "too short"), (490_000, "30")])
def test_a_clip_that_the_model_cannot_take_whole_is_refused(stages, num_samples, problem):
    with pytest.raises(InvalidRequest, match=problem):
        item_of(stages, clip_of(num_samples))


def test_a_pass_yields_in_every_layer_and_may_be_overtaken(stages, cpu_kernels):
    tower = stages.family.load_tower(stages.family.modalities["audio"].tower, cpu_kernels, max_tokens=64)
    item = item_of(stages, clip_of(9000))
    tower_pass = tower.encode([{"input_features": torch.from_numpy(item.preprocess()["input_features"])}])
    num_yields = 0
    with pytest.raises(StopIteration) as stop:
        while True:
            next(tower_pass)
            num_yields += 1
            list(tower.encode([tower.dummy_inputs(largest=False)]))
    assert num_yields > gemma4.AUDIO["num_hidden_layers"]
    assert torch.equal(stop.value.value[0], stages.embeddings(item))


def test_bfloat16_on_the_reference_back_end_is_close(folder, stages):
    item = item_of(stages, clip_of(9000))
    embeddings = Stages(folder, ReferenceKernels(torch.bfloat16)).embeddings(item)
    assert embeddings.dtype == torch.bfloat16
    assert torch.cosine_similarity(embeddings.float(), stages.embeddings(item)).min() > 0.98


@pytest.mark.parametrize(
    ("changes", "extractor", "problem"),
    [
        ({"attention_context_right": 2}, {}, "attention_context_right = 2; supported: 0"),
        ({"attention_context_left": 7}, {}, "attention_context_left = 7; supported: 13"),
        ({"hidden_act": "relu"}, {}, "hidden_act = 'relu'"),
        ({"num_attention_heads": 5}, {}, "must divide"),
        ({}, {"feature_size": 80}, "feature_size is 80; this model needs 128"),
    ],
)
def test_an_unsupported_config_is_refused_before_any_weights(folder, tmp_path, changes, extractor, problem):
    shutil.copy(folder / "config.json", tmp_path)
    (tmp_path / "processor_config.json").write_text(json.dumps({"feature_extractor": extractor}))
    with pytest.raises(StartupError, match=problem):
        open_family(Settings(str(tmp_path), hf_overrides={"audio_config": changes}), weights=False)
