"""Qwen3-MoE against transformers: its config's switches, its quantised layouts and a running server."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support import quantizing, qwen3_moe
from support.in_process import Stages
from support.processes import Serve
from support.server_parity import generate_cold_and_warm, max_logprob_error
from triptych.client import message
from triptych.kernels.reference import ReferenceKernels

TEXTS = ["Count" + " on" * 20, "Why?"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return qwen3_moe.save(tmp_path_factory.mktemp("qwen3_moe"))


def answers(stages, texts=TEXTS, **engine_options):
    requests = [stages.chat([message("user", text)], 6, logprobs=1, ignore_eos=True) for text in texts]
    return stages.run(requests, stages.engine(**engine_options))


def assert_matches(stages, oracle_folder):
    oracle = qwen3_moe.TextOracle(oracle_folder)
    for text, result in zip(TEXTS, answers(stages, max_num_batched_tokens=11), strict=True):
        expected, _ = oracle.logprobs(text, [], result.tokens)
        torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("tuned", [True, False])
def test_the_published_layout(folder, cpu_kernels, tuned):
    assert "model.layers.2.mlp.experts.11.gate_proj.weight" in load_file(folder / "model.safetensors")
    assert_matches(Stages(folder, cpu_kernels if tuned else ReferenceKernels()), folder)


def test_an_answer_has_the_same_bits_alone_and_in_chunks_beside_another(folder, cpu_kernels):
    stages = Stages(folder, cpu_kernels)
    assert answers(stages, TEXTS[:1])[0].logprobs == answers(stages, max_num_batched_tokens=7)[0].logprobs


@pytest.mark.parametrize(
    "changes",
    [
        {"decoder_sparse_step": 2, "mlp_only_layers": None, "norm_topk_prob": False},
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 3, "attention_bias": True},
    ],
)
def test_the_configs_switches(tmp_path, cpu_kernels, changes):
    assert_matches(Stages(qwen3_moe.save(tmp_path, **changes), cpu_kernels), tmp_path)


def test_as_transformers_keeps_it_in_memory(folder, cpu_kernels, tmp_path):
    oracle = qwen3_moe.TextOracle(folder)
    oracle.model.save_pretrained(tmp_path, save_original_format=False)
    oracle.tokenizer.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert "num_experts" not in json.loads((tmp_path / "config.json").read_text())
    assert_matches(Stages(tmp_path, cpu_kernels), folder)


@pytest.mark.parametrize("method", ["awq", "fp8"])
def test_quantized_experts(folder, cpu_kernels, tmp_path, method):
    packed, plain = quantizing.quantize(folder, tmp_path, method)
    assert_matches(Stages(packed, cpu_kernels), plain)


@pytest.mark.slow
def test_two_ranks_of_a_server_with_yarn(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    folder = qwen3_moe.save(tmp_path / "served", max_position_embeddings=128)
    oracle = qwen3_moe.TextOracle(qwen3_moe.save(tmp_path / "scaled", rope_scaling=scaling))
    flags = "-tp", 2, "--max-num-batched-tokens", 23, "--threads", 1, "--rope-scaling", json.dumps(scaling)
    with Serve(folder, *flags) as server:
        outputs = generate_cold_and_warm(server, [("Count" + " on" * 110, []), ("Hello", []), ("Why?", [])])
    assert max_logprob_error(outputs, oracle) < 1e-3
