"""compressed-tensors and GPTQ checkpoints, against the weights that those libraries dequantize them to."""

import dataclasses
import functools
import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from support import format_libraries, image_files, quantizing
from support.cases import CASES
from support.in_process import Stages
from support.models import edit_json, save_tiny_llama
from support.published_quantization import PUBLISHED_QUANTIZATION
from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.dry_run import DryRunReader
from triptych.checkpoints.linear_weights import read_weight
from triptych.checkpoints.quantization_config import load_time_quantization
from triptych.checkpoints.shard import Shard
from triptych.checkpoints.weights import WeightReader
from triptych.cli.main import main
from triptych.client import image, message
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.kernels.cpu.backend import CpuKernels
from triptych.kernels.quantization import QuantizedWeight
from triptych.models.layers.tensor_parallel import TensorParallelGroup
from triptych.models.planning.inspection import inspect
from triptych.models.planning.memory_plan import host_plan
from triptych.models.registry import open_family


def save_layers(folder, tensors, config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config} if config else {}))


def assert_reads_as(folder, layer, expected):
    """Checks the whole matrix, and shards that start inside a word and inside a group."""
    checkpoint = Checkpoint(folder)
    assert not load_time_quantization(checkpoint, None)
    height, width = expected.shape
    for rows, columns in ((slice(0, height), slice(0, width)), (slice(3, 13), slice(21, 42))):
        shard = Shard(height, width, rows, columns)
        weight = read_weight(WeightReader(checkpoint), layer, shard)
        assert isinstance(weight, QuantizedWeight)
        assert torch.equal(weight.float(), expected[rows, columns])
    dry_run = DryRunReader(checkpoint)
    read_weight(dry_run, layer, shard)
    assert not dry_run.problems


# One layer


@pytest.mark.parametrize("method", quantizing.INTEGER_METHODS)
def test_a_layer_has_exactly_the_weights_that_its_library_gives(tmp_path, method):
    weight = torch.randn(22, 80)
    # A zero point of 0, which GPTQ's first version cannot store within its own bits.
    weight[4] = weight[4].abs()
    pack, config = quantizing.method_of(method)
    tensors, expected = pack("layer", weight)
    assert (expected - weight).norm() < 0.2 * weight.norm()
    save_layers(tmp_path, tensors, config)
    assert_reads_as(tmp_path, "layer", expected)


@pytest.mark.parametrize("config", PUBLISHED_QUANTIZATION)
def test_published_configs(tmp_path, config):
    config, (method, options) = PUBLISHED_QUANTIZATION[config]
    tensors, expected = quantizing.method_of(method, **options)[0]("layer", torch.randn(16, 256))
    save_layers(tmp_path, tensors, config)
    assert_reads_as(tmp_path, "layer", expected)


def test_each_layer_finds_its_own_among_several_schemes(tmp_path):
    groups = [{"group": 32}, {"group": 16}, {"bits": 8, "group": 32}, {"group": 32, "sym": False}]
    groups += [{"group": 32, "actorder": "group"}, {"bits": 8, "group": None, "inputs": "dynamic"}]
    rules = [{}, {"bits": 8}, {"group": 32}]
    dynamic = {"dynamic": {r"+:.*\.1": {"bits": 8}, r".*\.2": {"group_size": 32}, "-:lm_head": {}}}
    for pack, config, all_options in (
        (format_libraries.compressed_tensors, format_libraries.compressed_tensors_config(*groups), groups),
        (format_libraries.gptq, format_libraries.gptq_config() | dynamic, rules),
    ):
        layers = [pack(f"a.{index}", torch.randn(16, 64), **each) for index, each in enumerate(all_options)]
        save_layers(tmp_path, {name: each for tensors, _ in layers for name, each in tensors.items()}, config)
        for index, (_, expected) in enumerate(layers):
            assert_reads_as(tmp_path, f"a.{index}", expected)


def test_what_older_releases_of_compressed_tensors_saved(tmp_path):
    tensors, expected = format_libraries.compressed_tensors("layer", torch.randn(16, 64))
    tensors["layer.weight_zero_point"] = torch.zeros(16, 4, dtype=torch.int8)
    tensors["layer.weight_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    save_layers(tmp_path, tensors, None)
    edit_json(tmp_path / "config.json", compression_config=format_libraries.compressed_tensors_config())
    assert_reads_as(tmp_path, "layer", expected)


def test_auto_gptqs_own_files_are_enough(tmp_path):
    tensors, expected = format_libraries.gptq("layer", torch.randn(16, 64), sym=False)
    del tensors["layer.g_idx"]
    save_layers(tmp_path, tensors, None)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 16, "sym": false}')
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-16g.safetensors")
    assert_reads_as(tmp_path, "layer", expected)


def test_gptqs_version_may_be_only_in_its_own_file_and_cannot_shift_symmetric_weights(tmp_path):
    for sym, own_file in ((True, {}), (False, {"checkpoint_format": "gptq_v2"})):
        tensors, expected = format_libraries.gptq("layer", torch.randn(16, 64), sym=sym, version=2)
        save_layers(tmp_path, tensors, {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": sym})
        (tmp_path / "quantize_config.json").write_text(json.dumps(own_file))
        assert_reads_as(tmp_path, "layer", expected)


def test_a_group_index_out_of_range_never_reaches_a_kernel(tmp_path):
    tensors, expected = format_libraries.gptq("layer", torch.randn(16, 64), desc_act=True)
    tensors["layer.g_idx"][5] = 4
    save_layers(tmp_path, tensors, format_libraries.gptq_config(desc_act=True))
    with pytest.raises(StartupError, match="g_idx is damaged: its values must be from 0 to 3"):
        assert_reads_as(tmp_path, "layer", expected)


# Whole models


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        (
            "qwen3_vl_moe",
            "w4a16-act-order",
            {"group": 4, "experts": "separate", "skip": r"0\.self_attn\.k_proj"},
        ),
        slow("qwen3_vl", "w8a8-static", {"skip": r"visual|1\.mlp\.gate_proj"}),
        slow("qwen3_vl_moe", "gptq-v2", {"experts": "separate"}),
        slow("gemma4_a4b", "w4a16-asym", {"experts": "stacked", "skip": r"vision|router|\.mlp\."}),
        slow("gemma4_a4b", "w8a8", {"experts": "separate"}),
        slow("gemma4_e2b", "gptq-int8-act-order", {"skip": r"0\.mlp\.up_proj"}),
        slow("qwen3_5", "w4a16", {"group": 4, "skip": r"in_proj_b|q_proj|mtp"}),
        slow("qwen3_5_moe", "gptq-act-order", {"experts": "separate", "skip": "visual|mtp"}),
        slow("llava", "w8a8", {"skip": "v_proj"}),
        slow("aria", "gptq-act-order", {"skip": r"1\.mlp\.shared_experts\.up_proj"}),
    ],
)
def test_a_model_answers_as_transformers_does_with_the_dequantized_weights(
    folders, cpu_kernels, tmp_path, name, method, options
):
    packed, plain = quantizing.quantize(folders[name], tmp_path, method, **options)
    stages = Stages(packed, cpu_kernels)
    findings = inspect(stages.family)
    assert (findings.problems, findings.unexpected) == ([], [])
    picture = image_files.noise(0, (90, 60))
    request = stages.chat([message("user", image(picture), "Why?")], 6, logprobs=1, ignore_eos=True)
    [result] = stages.run([request])
    expected, _ = CASES[name].oracle(plain).logprobs("Why?", [picture], result.tokens)
    torch.testing.assert_close(torch.tensor(result.logprobs), expected.amax(1), atol=1e-3, rtol=0)
    assert stages.run([request], stages.engine(max_num_batched_tokens=5))[0].logprobs == result.logprobs


@pytest.fixture(scope="module")
def quantized_llama(tmp_path_factory):
    """Returns a function from a method to a text model that has little besides its linear layers."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 64}
    source = save_tiny_llama(tmp_path_factory.mktemp("llama"), **sizes, tie_word_embeddings=False)

    @functools.cache
    def quantize(method):
        return quantizing.quantize(source, tmp_path_factory.mktemp(method), method, skip="k_proj")[0]

    return quantize


class CountingKernels(CpuKernels):
    """Counts the bytes of the layers that it packs."""

    num_bytes = 0

    def pack(self, *arguments, **options):
        layer = super().pack(*arguments, **options)
        tensors = (layer.weight, layer.group_indices)
        self.num_bytes += sum(tensor.nbytes for tensor in tensors if tensor is not None)
        return layer


@pytest.mark.parametrize(
    ("method", "ranks"),
    [("w4a16", 1), ("w4a16-act-order", 2), ("w8a8", 1), ("gptq", 2), ("gptq-int8-act-order", 1)],
)
def test_weights_stay_packed_and_take_the_memory_that_is_planned(quantized_llama, method, ranks):
    folder = quantized_llama(method)
    settings = Settings(str(folder), tensor_parallel_size=ranks)
    family = open_family(settings)
    kernels = CountingKernels(1)
    for rank in range(ranks):
        family.load_language_model(kernels, 1, TensorParallelGroup(rank, ranks))
    table_bytes = family.checkpoint.tensors["model.embed_tokens.weight"].nbytes
    planned = host_plan("decoder", family, settings)["weights"]
    assert kernels.num_bytes + table_bytes == pytest.approx(planned, rel=0.03)

    unpacked = host_plan("decoder", family, dataclasses.replace(settings, kernels="reference"))["weights"]
    assert unpacked == pytest.approx(4 * (6 * 256 * 256 + 2 * 64 * 256), rel=0.01)
    assert planned < 0.55 * unpacked


# Checking


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr("triptych.cli.main.start_logging", lambda *_: None)

    def run(*arguments, passes=False):
        result = CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)
        assert (result.exit_code == 0) == passes, result.output
        return result.output

    return run


def test_check_names_the_format_and_the_flag_takes_vllms_names(check, quantized_llama):
    report = check(quantized_llama("w8a8"), "-q", "compressed-tensors", passes=True)
    assert "quantised with compressed-tensors (8 bits; inputs are quantised only under" in report
    assert "give --quantization compressed-tensors, or no flag" in check(
        quantized_llama("w4a16"), "-q", "awq"
    )
    assert "is compressed-tensors; give that" in check(quantized_llama("w4a16"), "-q", "fp8")
    assert "is gptq; give that" in check(quantized_llama("gptq"), "-q", "awq_marlin")
    for name in ("gptq", "gptq_marlin", "auto_gptq", "moe_wna16"):
        assert "gptq (4 bits, groups of 16)" in check(quantized_llama("gptq"), "-q", name, passes=True)


def with_weights(stored_format="pack-quantized", **fields):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16} | fields}
    return {"format": stored_format, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("method", "changes", "problem"),
    [
        ("w4a16", with_weights("nvfp4-pack-quantized", type="float"), "in the nvfp4-pack-quantized format;"),
        ("w4a16", with_weights("mxfp4-pack-quantized", type="float"), "in the mxfp4-pack-quantized format;"),
        ("w4a16", with_weights("mixed-precision", type="float"), "of the type float4;"),
        ("w4a16", with_weights("marlin-24"), "in the marlin-24 format;"),
        ("w4a16", with_weights("dense"), "saved without being compressed"),
        ("w4a16", with_weights(num_bits=3), "3-bit compressed-tensors;"),
        ("w4a16", with_weights(strategy="block"), "with block scales;"),
        ("w4a16", with_weights(group_size="16"), "group_size must be a whole number"),
        ("w4a16", with_weights(group_size=32), "implies [256, 8] (hidden_size = 256; quantization_config's"),
        ("w4a16", with_weights(num_bits=8), "weight_packed has the shape [256, 32]"),
        ("w4a16", with_weights(symmetric=False), "weight_zero_point is missing"),
        ("w4a16", with_weights(actorder="group"), "weight_g_idx is missing"),
        ("w4a16", {"config_groups": ["group_0"]}, "has a bad quantization_config"),
        ("w4a16", {"config_groups": None}, "has no quantization_config that describes them"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask format;"),
        ("w4a16", {"transform_config": {"config_groups": {"R4": {"type": "hadamard"}}}}, "transforms"),
        ("gptq", {"bits": 2}, "2-bit GPTQ;"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 3}}}, "3-bit GPTQ;"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout;"),
        ("gptq", {"is_marlin_format": True}, "GPTQ in the marlin layout;"),
        ("gptq", {"pack_dtype": "int16"}, "packed into int16;"),
        ("gptq", {"rotation": "hadamard"}, "hadamard rotation;"),
        ("gptq", {"quant_method": "awq", "version": "gemv"}, "4-bit AWQ (gemv);"),
        ("gptq", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt (NVFP4);"),
        ("gptq", {"quant_method": "mxfp4"}, "quantised with mxfp4;"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_from_its_config_and_headers(
    check, quantized_llama, method, changes, problem
):
    assert problem in check(
        quantized_llama(method), "--hf-overrides", json.dumps({"quantization_config": changes})
    )


def test_other_tools_checkpoints_are_named(check, tmp_path):
    (tmp_path / "model.Q4_K_M.gguf").touch()
    for model in (tmp_path, tmp_path / "model.Q4_K_M.gguf"):
        assert "is GGUF, which cannot be read" in check(model)
    folder = save_tiny_llama(tmp_path / "llama", vocab_size=64)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert "quantised with modelopt (NVFP4);" in check(folder)
    edit_json(folder / "config.json", quantization={"bits": 4, "group_size": 64})
    assert "quantised with mlx;" in check(folder)


def test_a_quantized_head_is_read_and_a_quantized_embedding_table_is_refused(check, tmp_path):
    folder = save_tiny_llama(tmp_path, vocab_size=64, tie_word_embeddings=True)
    pack, config = quantizing.method_of("w4a16")
    edit_json(folder / "config.json", quantization_config=config)
    tensors = load_file(folder / "model.safetensors") | pack("lm_head", torch.randn(64, 48))[0]
    save_file(tensors, folder / "model.safetensors")
    assert "warning" not in check(folder, passes=True)
    tensors |= pack("model.embed_tokens", tensors.pop("model.embed_tokens.weight"))[0]
    save_file(tensors, folder / "model.safetensors")
    assert "model.embed_tokens is quantised, which is not supported" in check(folder)
