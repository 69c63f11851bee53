"""Flags, variables and the config file."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from triptych.cli import launcher, one_service
from triptych.cli.flags import flag, to_arguments
from triptych.cli.main import main
from triptych.cli.vllm_flags import VLLM_FLAGS
from triptych.core.machine import usable_cores, usable_memory
from triptych.core.settings import DECLARATIONS, Settings
from triptych.core.sizes import parse_size

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def parse(monkeypatch):
    """The settings of each model that a command line asks for, or its error message."""
    seen = []
    monkeypatch.setattr(launcher, "launch", lambda _, models: seen.append(models))
    monkeypatch.setattr(one_service, "run_service", lambda _, settings: seen.append([settings]))
    monkeypatch.setattr("triptych.cli.main.start_logging", lambda *_: None)

    def run(*arguments, **variables):
        result = CliRunner().invoke(main, list(map(str, arguments)), env=variables)
        return result.output if result.exit_code else seen.pop()

    return run


def test_flags_take_hyphens_or_underscores_and_come_before_variables(parse):
    variables = {
        "TRIPTYCH_MAX_MODEL_LEN": "5",
        "TRIPTYCH_MAX_NUM_SEQS": "3",
        "TRIPTYCH_ENABLE_PREFIX_CACHING": "0",
    }
    assert parse("serve", "a", "--max_model_len=99", "b", "--kv-cache-memory-bytes", "2GiB", **variables) == [
        Settings(
            name, max_model_len=99, max_num_seqs=3, kv_cache_memory_bytes=2 << 30, enable_prefix_caching=False
        )
        for name in "ab"
    ]


def test_further_served_names_are_aliases(parse):
    [settings] = parse("serve", "a", "--served_model_name", "x", "y", "--port", 9)
    assert (settings.model_names, settings.port) == (("x", "y"), 9)


@pytest.mark.parametrize(
    ("service", "values"),
    [
        ("decoder", {"enable_prefix_caching": False, "dtype": "half", "uds": "/a b", "step_timeout": 0.5}),
        (
            "tokenizer",
            {"served_model_name": ("-x", "y z"), "mm_processor_kwargs": {"do_image_splitting": False}},
        ),
        ("encoder", {"encoder_cache_bytes": 0}),
    ],
)
def test_a_child_reads_back_the_settings_that_it_was_given(parse, service, values):
    settings = Settings("model", **values)
    assert parse(service, "model", *to_arguments(settings, service)) == [settings]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("--port", "70000"),
        ("--max-num-seqs", "0"),
        ("--dtype", "int8"),
        ("--mm-processor-kwargs", "[]"),
        ("--kv-cache-memory-bytes", "lots"),
    ],
)
def test_a_bad_value_names_its_flag(parse, name, value):
    assert re.search(f"{name}.*{re.escape(value)}", parse("serve", "a", name, value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_models_entry_comes_before_flags_and_flags_before_the_files_top(parse, tmp_path, encoding):
    lines = [
        "threads: 1",
        "max-num-seqs: 2",
        "models:",
        "- a",
        "- model: b",
        "  max_num_seqs: 4",
        "  served-model-name: é",
    ]
    (config := tmp_path / "config.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    assert parse("serve", "b", "c", "--config", config, "--max-num-seqs", 3) == [
        Settings("a", threads=1, max_num_seqs=3),
        Settings("b", threads=1, max_num_seqs=4, served_model_name=("é",)),
        Settings("c", threads=1, max_num_seqs=3),
    ]


def test_a_file_pasted_with_no_break_spaces_reads_the_same(parse, tmp_path):
    text = "threads: 1\nmodels:\n  - model: a\n    revision: b c".replace(" ", "\u00a0")
    (config := tmp_path / "config.yaml").write_bytes(text.encode())
    assert parse("serve", "--config", config) == [Settings("a", threads=1, revision="b\u00a0c")]


@pytest.mark.parametrize("text", ["0123", "yes", "1_000", "12:30", "1.10", "2026-01-02"])
def test_a_text_in_the_file_stays_as_typed(parse, tmp_path, text):
    (config := tmp_path / "config.yaml").write_text(
        f"api-key: {text}\nenable-prefix-caching: No\nmodels:\n- model: {text}\n  revision: {text}\n"
        "  served-model-name: [a, 007]\n  mm-processor-kwargs: {size: {longest_edge: 512}}"
    )
    [model] = parse("serve", "--config", config)
    assert (model.api_key, model.model, model.revision) == ((text,), text, text)
    assert (model.served_model_name, model.enable_prefix_caching) == (("a", "007"), False)
    assert model.mm_processor_kwargs == {"size": {"longest_edge": 512}}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("max-model-length: 5", "did you mean max-model-len"),
        ("models: [{model: a, port: 1}]", "belongs at the top"),
        ("models: [{threads: 1}]", "needs `model: NAME`"),
        ("threads: many", "threads: 'many' is not a whole number"),
        ("api-key:", "api-key is blank"),
        ("api-key: []", "api-key is blank"),
        ("api-key: [a, ~]", "api-key is blank"),
        ("models: [a]\nmodels: [b]", "line 2: models is given twice"),
        ("models: [{model: a, max-num-seqs: 1, max_num_seqs: 2}]", "max-num-seqs is given twice"),
        ("[", "cannot read"),
        ("", "name a model"),
    ],
)
def test_a_bad_config_file_names_the_cause(parse, tmp_path, text, problem):
    (config := tmp_path / "config.yaml").write_text(text)
    assert problem in parse("serve", "--config", config)


def test_sizes():
    texts = ["4096", "1.5KiB", "2Ki", "2K", "2k", "2 KB", "1gib"]
    assert list(map(parse_size, texts)) == [4096, 1536, 2048, 2048, 2000, 2000, 1 << 30]


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "4096"},
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4096",
        },
    ],
)
def test_a_containers_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 4096)


def test_a_container_without_limits_has_the_whole_machine(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000")
    assert usable_cores(tmp_path) == usable_cores(tmp_path / "absent")


def test_the_manual_lists_every_flag():
    manual = "".join(
        (DOCS / f"{page}.md").read_text() for page in ("configuration", "security", "operations", "gpu")
    )
    assert [name for name in DECLARATIONS if f"| `{flag(name)}`" not in manual] == []
    moving = (DOCS / "vllm.md").read_text()
    assert [name for name in VLLM_FLAGS if f"`{flag(name)}`" not in moving] == []


def test_vllms_flags_are_honoured_ignored_or_refused(parse):
    typed = "--model a --trust_remote_code -tp 1 --swap-space=4 --limit-mm-per-prompt.image 4"
    assert parse("serve", *typed.split()) == [Settings("a", limit_mm_per_prompt={"image": 4})]
    assert [parse("serve", "a", "--max-model-len", each)[0].max_model_len for each in ("8k", "8K")] == [
        8000,
        8192,
    ]
    assert "--enable-lora is not supported" in parse("serve", "a", "--enable-lora")
    assert "--max-model-len" in parse("serve", "a", "--max-model-length", 5)


def test_a_key_comes_from_vllms_variable_and_is_never_an_argument(parse):
    [settings] = parse("tokenizer", "a", VLLM_API_KEY="secret\n")
    assert settings.api_key == ("secret",)
    assert "secret" not in str(to_arguments(settings, "tokenizer"))
