"""Qwen3-ASR against transformers, in both published layouts, and its published sizes."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from support import quantizing, qwen3_asr
from support.audio_files import saved, warble
from support.in_process import Stages
from support.tokenizing import inputs_of
from triptych.client import audio, message
from triptych.core.errors import InvalidRequest, StartupError
from triptych.core.settings import Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.planning.inspection import inspect
from triptych.models.registry import open_family
from triptych.models.towers.interface import run_to_completion
from triptych.v1.transcription_pb2 import TranscriptionConfig

# Two windows, of which the second ends within its second chunk.
LONG = warble(0, 9.375)
SHORT = warble(1, 1.5)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return qwen3_asr.Qwen3AsrOracle(tmp_path_factory.mktemp("qwen3-asr"))


@pytest.fixture(scope="module")
def stages(oracle, cpu_kernels):
    return Stages(oracle.authors_folder, cpu_kernels)


def ask(stages, *clips):
    turns = [message("system", "Names"), message("user", *(audio(saved(clip)) for clip in clips), "Unread")]
    return stages.chat(turns, 8, logprobs=1, ignore_eos=True)


def assert_matches(request, result, oracle, clips, **prompt_options):
    expected, prompt = oracle.logprobs(clips, result.tokens, **prompt_options)
    assert list(request.prompt.token_ids) == prompt
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(1), atol=1e-3, rtol=0)
    assert result.tokens == expected.argmax(1).tolist()


@pytest.mark.parametrize("layout", ["authors", "converted"])
def test_in_odd_chunks_beside_another_request(oracle, stages, layout):
    if layout == "converted":
        stages = Stages(oracle.converted_folder, ReferenceKernels())
    requests = [ask(stages, LONG, SHORT), ask(stages, SHORT, LONG)]
    results = stages.run(requests, stages.engine(max_num_batched_tokens=23))
    assert_matches(requests[0], results[0], oracle, [LONG, SHORT], context="Names")
    assert results[0].logprobs != results[1].logprobs
    findings = inspect(stages.family)
    assert (findings.problems, findings.unexpected) == ([], [])


def test_a_transcription_is_prompted_with_its_context_and_language(oracle, stages):
    transcriber = stages.tokenizer.served.transcriber
    config = TranscriptionConfig(language="filipino", prompt="Names", timestamps="TIMESTAMPS_SEGMENTS")
    request = transcriber.clip_request(transcriber.parse_config(config), SHORT)
    request = replace(request, sampling=replace(request.sampling, max_tokens=8))
    [result] = stages.run([request])
    assert_matches(request, result, oracle, [SHORT], context="Names", prefill="language Filipino<asr_text>")


@pytest.mark.parametrize("num_samples", [1, 8001, 15_999, 16_000, 16_160, 128_000, 128_160])
def test_embeddings_at_the_edges_of_chunks_and_windows(oracle, stages, num_samples):
    clip = LONG[1000 : 1000 + num_samples]
    [item] = ask(stages, clip).media
    embeddings = stages.embeddings(item)
    assert len(embeddings) == item.num_tokens
    torch.testing.assert_close(embeddings, oracle.embeddings(clip), atol=2e-4, rtol=0)


def test_embeddings_have_the_same_bits_in_any_batch(stages):
    items = ask(stages, LONG, SHORT, warble(2, 25)).media
    inputs = [{name: torch.from_numpy(array) for name, array in inputs_of(item).items()} for item in items]
    together = run_to_completion(stages.encoder.tower.encode(inputs))
    assert all(map(torch.equal, together, map(stages.embeddings, items)))


def test_a_window_that_is_all_padding_is_refused(stages):
    inputs = inputs_of(ask(stages, SHORT).media[0])
    with pytest.raises(InvalidRequest, match="num_padding_frames"):
        stages.encoder.encode(inputs | {"num_padding_frames": np.float32([[800]])})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nf4", "fp8"])
def test_quantized_weights_match_the_same_values_unpacked(oracle, cpu_kernels, tmp_path, method):
    results = []
    for folder in quantizing.quantize(oracle.authors_folder, tmp_path, method):
        stages = Stages(folder, cpu_kernels)
        results += stages.run([ask(stages, SHORT)])
    assert results[0].logprobs == pytest.approx(results[1].logprobs, abs=1e-3)


def open_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return open_family(Settings(str(folder)), weights=False)


@pytest.mark.parametrize("size", ["0.6B", pytest.param("1.7B", marks=pytest.mark.slow)])
def test_a_published_size_asks_for_every_tensor_in_its_shape(tmp_path, size):
    config, num_parameters = qwen3_asr.PUBLISHED[size]
    with torch.device("meta"):
        tensors = qwen3_asr.new_model(config).named_parameters()
        header = {
            name: {"dtype": "BF16", "shape": each.shape, "data_offsets": [0, 0]} for name, each in tensors
        }
        data = json.dumps(header).encode()
        (tmp_path / "model.safetensors").write_bytes(len(data).to_bytes(8, "little") + data)
        for spelling in (config, qwen3_asr.authors_config(config)):
            family = open_config(tmp_path, spelling)
            findings = inspect(family)
            assert (findings.problems, findings.unexpected) == ([], [])
            assert sum(map(math.prod, findings.shapes.values())) == num_parameters
            assert family.language_model.layers[0].rope.parameters["rope_theta"] == 1e6


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"architectures": ["Qwen3ASRForTokenClassification"]}, "is a forced aligner"),
        (
            {"thinker_config": {"model_type": "qwen3_forced_aligner", "classify_num": 5000}},
            "is a forced aligner",
        ),
        ({"audio_config": {"output_dim": 7}}, "output_dim, 7, is not"),
        ({"audio_config": {"output_dim": 1024, "n_window_infer": 750}}, "n_window_infer must be a multiple"),
    ],
)
def test_an_unusable_checkpoint_is_refused_by_its_config(tmp_path, changes, problem):
    config, _ = qwen3_asr.PUBLISHED["0.6B"]
    with pytest.raises(StartupError, match=problem):
        open_config(tmp_path, config | changes)
