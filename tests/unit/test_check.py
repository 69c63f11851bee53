"""`triptych check`, and the memory that loading takes."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner
from safetensors.torch import load_file

from support import families, quantizing
from support.models import SMOLLM, edit_json, folder_of, save_tiny_llama
from triptych.cli.main import main
from triptych.core.sizes import GIB, parse_size


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return families.save_aria(tmp_path_factory.mktemp("aria"))


@pytest.fixture
def aria(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "aria")


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr("triptych.cli.main.start_logging", lambda *_: None)
    monkeypatch.setattr("triptych.models.planning.machine.usable_memory", lambda: 8 * GIB)

    def run(*arguments, passes=False):
        result = CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)
        assert (result.exit_code == 0) == passes, result.output
        return result.output

    return run


def test_a_good_checkpoint_gets_a_plan(check, aria):
    report = check(
        families.as_arias_authors_saved_it(aria), "-tp", 4, "--kv-cache-memory-bytes", "1MiB", passes=True
    )
    assert "warning" not in report
    assert re.search(
        r"encoder: .*weights.*activations.*\n.*\n.*decoder: .*4 MiB for --kv-cache-memory-bytes", report
    )
    assert "about 4,096 tokens: 1.0 requests" in report


def test_a_renamed_projector_key_is_named_both_ways(check, aria):
    families.edit_names(aria, ("layer_norm_kv", "norm_kv"))
    report = check(aria)
    prefix = "multi_modal_projector.cross_attn"
    assert f"{prefix}.layer_norm_kv.weight is missing; the checkpoint has {prefix}.norm_kv.weight" in report
    assert f"norm_kv.bias is not expected; the nearest expected name is {prefix}.layer_norm_kv.bias" in report


def test_an_expert_width_that_falls_back_to_the_default_is_blamed_on_its_field(check, aria):
    text = json.loads((aria / "config.json").read_text())["text_config"]
    del text["intermediate_size"]
    edit_json(aria / "config.json", text_config=text)
    shapes = "has the shape [8, 64, 48], but config.json implies [8, 64, 8192]"
    assert f"{shapes} (text_config.intermediate_size = 4096, by default), and 1 more like it" in check(
        aria, "-tp", 4
    )
    check(aria, "-tp", 4, "--hf-overrides", '{"text_config": {"intermediate_size": 24}}', passes=True)


def test_a_size_that_cannot_work_is_refused_with_those_that_can(check, aria, tiny_whisper):
    assert "it can be 1, 2, 4\n" in check(aria, "-tp", 3)
    assert "must be 1\n" in check(tiny_whisper, "-tp", 2)


def test_a_wrong_quantization_flag_and_a_truncated_shard(check, tmp_path):
    source = save_tiny_llama(tmp_path / "source", hidden_size=64, intermediate_size=96)
    packed, plain = quantizing.quantize(source, tmp_path, "awq")
    check(packed, "-q", "awq_marlin", passes=True)
    assert "is awq; give that, or no flag" in check(packed, "-q", "bitsandbytes")
    assert "only int8, int4 and fp8 can be applied at load" in check(plain, "-q", "awq")
    assert "is not quantised" in check(plain, "-q", "compressed-tensors")
    assert "2 models are named a" in check(plain, packed, "--served-model-name", "a")
    assert "hqq" in check(packed, "--hf-overrides", '{"quantization_config": {"quant_method": "hqq"}}')
    (plain / "model.safetensors").write_bytes((plain / "model.safetensors").read_bytes()[:-9])
    assert "is cut short" in check(plain)


def test_what_cannot_fit_is_refused_with_flags_that_do(check, tiny_voxtral, monkeypatch):
    monkeypatch.setattr("triptych.models.planning.machine.usable_memory", lambda: 1.5 * GIB)
    [remedy] = re.findall("it would fit with (.*)", check(tiny_voxtral, "--max-encoder-streams", 9000))
    assert remedy.startswith("--max-encoder-streams 1 ")
    check(tiny_voxtral, *remedy.split(), passes=True)


def test_a_remedy_says_what_length_is_left_and_names_no_needless_flag(check, aria, monkeypatch):
    monkeypatch.setattr("triptych.models.planning.machine.usable_memory", lambda: 1.5 * GIB)
    long = "--hf-overrides", '{"text_config": {"max_position_embeddings": 1000000}}'
    report = check(aria, *long, "--max-num-batched-tokens", 20_000_000)
    [remedy] = re.findall("it would fit with (.*)", report)
    assert remedy.split()[::2] == ["--max-num-batched-tokens", "--kv-cache-memory-bytes", "--max-model-len"]
    assert "only as long as the cache" not in check(aria, *long, *remedy.split(), passes=True)


@pytest.mark.parametrize(
    ("section", "changes", "problem"),
    [
        ("text_config", {"moe_topk": 20}, "cannot choose 20 of 8 experts"),
        ("text_config", {"vocab_size": None}, "text_config.vocab_size must be a whole number"),
        ("vision_config", {"num_attention_heads": 0}, "vision_config.num_attention_heads must be"),
        ("vision_config", {"num_attention_heads": 5}, "5 heads do not divide a width of 32"),
    ],
)
def test_an_impossible_config_is_named(check, aria, section, changes, problem):
    assert problem in check(aria, "--hf-overrides", json.dumps({section: changes}))


def test_a_missing_bias_is_not_taken_for_zero(check, aria):
    families.edit_names(aria, (r"1\.mlp\.fc2\.bias", "1.mlp.fc2.b"))
    assert "layers.1.mlp.fc2.bias is missing; the checkpoint has" in check(aria)


def test_a_hub_model_is_checked_without_its_weights(check, tmp_path):
    assert "272 tensors" in check(SMOLLM, "--download-dir", tmp_path, passes=True)
    assert not list(tmp_path.rglob("*.safetensors"))


LOADING = """
import re, sys
from pathlib import Path
from triptych.core.settings import Settings
from triptych.kernels.cpu.backend import CpuKernels
from triptych.models.registry import open_family

def kib(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def load(folder):
    return open_family(Settings(folder, quantization=sys.argv[3])).load_language_model(kernels, 8)

kernels = CpuKernels(1)
load(sys.argv[1])
before = kib("VmRSS")
model = load(sys.argv[2])
print((kib("VmHWM") - before) * 1024)
"""


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_loading_peaks_little_above_the_weights(tiny_llama, quantization):
    folder = folder_of(SMOLLM)
    sizes = {name: each.nbytes for name, each in load_file(folder / "model.safetensors").items()}
    table = sizes.pop("model.embed_tokens.weight")
    loaded = 2 * table + sum(sizes.values()) / (2 if quantization == "fp8" else 1)
    command = [sys.executable, "-c", LOADING, tiny_llama, folder, quantization]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < 1.2 * loaded + table


def test_it_says_whether_a_model_is_native_and_has_met_real_weights(check, aria, tiny_llama):
    assert "native; this model type has been tested only on small random weights" in check(aria, passes=True)
    assert "native; this model type has been tested on real weights" in check(tiny_llama, passes=True)
    forced = check(tiny_llama, "--model-impl", "transformers", passes=True)
    assert "falls back to transformers; this model type has not been tested that way" in forced


def test_a_max_model_len_past_the_limit_gets_a_warning(check, aria):
    report = check(aria, "--max-model-len", 4097, passes=True)
    assert "warning: --max-model-len is past this model's limit, so 4,096 applies" in report
    assert "warning" not in check(aria, "--max-model-len", 4096, passes=True)


def test_the_language_model_alone_plans_no_tower(check, aria, tiny_whisper):
    report = check(aria, "--language-model-only", passes=True)
    assert "encoder" not in report
    assert "warning" not in report
    weights = r"decoder: .*?\((.*?) for weights"
    assert re.search(weights, report)[1] == re.search(weights, check(aria, passes=True))[1]
    assert "only transcribes speech" in check(tiny_whisper, "--language-model-only")


def test_the_total_is_the_sum_of_the_processes(check, aria):
    report = check(aria, "--memory", "64GiB", passes=True)
    parts = re.findall(r"^  (?:gateway|tokenizer|encoder|decoder): ([\d.]+ \w+)", report, re.MULTILINE)
    [totals] = re.findall(r"total: (.*), of 64 GiB available, besides (.*) of mapped files", report)
    assert len(parts) == 4
    assert sum(map(parse_size, totals)) == pytest.approx(sum(map(parse_size, parts)), rel=0.05)
    assert "fit" in check(aria, "--memory", "1GiB")


def test_a_plan_for_a_card_that_this_machine_lacks(check, aria):
    assert re.search(
        r"total on the L4: .*, of 22.5 GiB", check(aria, "--gpu", "l4", "--memory=64GiB", passes=True)
    )
    assert "24GiB, or one of" in check(aria, "--gpu", "voodoo")
