"""How settings are read from flags, environment variables and the config file."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from support.recommended_commands import RECOMMENDED_FLAGS
from triptych.cli.flags import to_arguments
from triptych.cli.main import main
from triptych.cli.vllm_flags import VLLM_FLAGS
from triptych.core.settings import DECLARATIONS, Settings, flag
from triptych.core.sizes import GIB, parse_size

DOCS = Path(__file__).parents[2] / "docs"


def test_flags_take_hyphens_or_underscores_and_override_env_vars(parse):
    env = {
        "TRIPTYCH_MAX_MODEL_LEN": "5",
        "TRIPTYCH_MAX_NUM_SEQS": "3",
        "TRIPTYCH_ENABLE_PREFIX_CACHING": "0",
    }
    models = parse("serve", "a", "--max_model_len=99", "b", "--kv-cache-memory-bytes", "2GiB", env=env)
    expected = {
        "max_model_len": 99,
        "max_num_seqs": 3,
        "kv_cache_memory_bytes": 2 * GIB,
        "enable_prefix_caching": False,
    }
    assert models == [Settings("a", **expected), Settings("b", **expected)]


def test_multi_valued_flag_takes_values_up_to_the_next_flag(parse):
    [settings] = parse("serve", "a", "--served_model_name", "x", "y", "--port", 9)
    assert settings.model_names == ("x", "y")
    assert settings.port == 9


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
def test_settings_round_trip_through_arguments(parse, service, values):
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
def test_bad_value_error_names_the_flag(parse, name, value):
    output = parse("serve", "a", name, value)
    assert re.search(f"{name}.*{re.escape(value)}", output)


@pytest.mark.parametrize(
    ("text", "num_bytes"),
    [
        ("4096", 4096),
        ("1.5KiB", 1536),
        ("2Ki", 2048),
        ("2K", 2048),
        ("2k", 2000),
        ("2 KB", 2000),
        ("1gib", 1 << 30),
    ],
)
def test_parse_size(text, num_bytes):
    assert parse_size(text) == num_bytes


@pytest.mark.parametrize(("text", "num_tokens"), [("8k", 8000), ("8K", 8192)])
def test_token_counts_take_vllms_suffixes(parse, text, num_tokens):
    [settings] = parse("serve", "a", "--max-model-len", text)
    assert settings.max_model_len == num_tokens


def test_vllm_flags_are_honored_ignored_or_rejected(parse):
    arguments = "--model a --trust_remote_code -tp 1 --swap-space=4 --limit-mm-per-prompt.image 4"
    assert parse("serve", *arguments.split()) == [Settings("a", limit_mm_per_prompt={"image": 4})]
    assert "--enable-lora is not supported" in parse("serve", "a", "--enable-lora")
    assert "--max-model-len" in parse("serve", "a", "--max-model-length", 5)


def test_api_key_is_read_from_vllms_env_var_and_never_passed_as_an_argument(parse):
    [settings] = parse("tokenizer", "a", env={"VLLM_API_KEY": "secret\n"})
    assert settings.api_key == ("secret",)
    assert "secret" not in str(to_arguments(settings, "tokenizer"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_model_entry_overrides_flags_which_override_the_top_level(parse, config_path, encoding):
    lines = [
        "threads: 1",
        "max-num-seqs: 2",
        "models:",
        "- a",
        "- model: b",
        "  max_num_seqs: 4",
        "  served-model-name: é",
    ]
    config_path.write_bytes("\r\n".join(lines).encode(encoding))
    assert parse("serve", "b", "c", "--config", config_path, "--max-num-seqs", 3) == [
        Settings("a", threads=1, max_num_seqs=3),
        Settings("b", threads=1, max_num_seqs=4, served_model_name=("é",)),
        Settings("c", threads=1, max_num_seqs=3),
    ]


def test_config_file_may_be_indented_with_no_break_spaces(parse, config_path):
    text = "threads: 1\nmodels:\n  - model: a\n    revision: b c".replace(" ", "\u00a0")
    config_path.write_bytes(text.encode())
    assert parse("serve", "--config", config_path) == [Settings("a", threads=1, revision="b\u00a0c")]


@pytest.mark.parametrize("text", ["0123", "yes", "1_000", "12:30", "1.10", "2026-01-02"])
def test_config_file_strings_are_not_converted_by_yaml(parse, config_path, text):
    lines = [
        f"api-key: {text}",
        "enable-prefix-caching: No",
        "models:",
        f"- model: {text}",
        f"  revision: {text}",
        "  served-model-name: [a, 007]",
        "  mm-processor-kwargs: {size: {longest_edge: 512}}",
    ]
    config_path.write_text("\n".join(lines))
    [settings] = parse("serve", "--config", config_path)
    assert settings.api_key == (text,)
    assert settings.model == text
    assert settings.revision == text
    assert settings.served_model_name == ("a", "007")
    assert settings.enable_prefix_caching is False
    assert settings.mm_processor_kwargs == {"size": {"longest_edge": 512}}


@pytest.mark.parametrize(
    ("text", "message"),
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
def test_bad_config_file_error_names_the_cause(parse, config_path, text, message):
    config_path.write_text(text)
    assert message in parse("serve", "--config", config_path)


def test_docs_list_every_flag():
    pages = ["configuration.md", "security.md", "operations.md", "gpu.md"]
    reference = "".join((DOCS / page).read_text() for page in pages)
    assert [name for name in DECLARATIONS if f"| `{flag(name)}`" not in reference] == []
    migration_guide = (DOCS / "vllm.md").read_text()
    assert [name for name in VLLM_FLAGS if f"`{flag(name)}`" not in migration_guide] == []


@pytest.mark.parametrize("flags", [flags for each in RECOMMENDED_FLAGS.values() for flags in each])
def test_the_commands_that_makers_recommend_are_accepted(parse, flags):
    [settings] = parse("serve", "a", *shlex.split(flags))
    assert settings.model == "a"


def test_media_limits_in_vllms_older_form(parse):
    [settings] = parse("serve", "a", "--limit-mm-per-prompt", "image=4,audio=1")
    assert settings.limit_mm_per_prompt == {"image": 4, "audio": 1}


def test_help_groups_every_flag_with_the_common_ones_first():
    text = CliRunner().invoke(main, ["serve", "--help"]).output
    common, _, others = text.partition("The checkpoint and its names:")
    assert "--max-model-len N" in common
    assert "--rope-theta" in others.partition("Devices, dtypes and kernels:")[0]
    assert all(f" {flag(name)} " in text for name, each in DECLARATIONS.items() if "serve" in each.commands)
