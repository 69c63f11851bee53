"""No accident on a command line or in a config file lets anybody in, and no message shows a secret."""

import base64
import logging
import random
import shlex

import pytest

from support.hub import MODEL
from triptych.cli.flags import to_arguments, to_env_vars
from triptych.client import Client
from triptych.core.api_keys import ApiKeys
from triptych.core.settings import Settings
from triptych.telemetry.logs import start_logging

SECRET = "hunter2"


@pytest.fixture
def run(parse, use_endpoint, tmp_path, monkeypatch):
    """Runs a command line offline, beside a checkpoint folder `local` and with `cached` in the hub cache."""
    (tmp_path / "local").mkdir()
    (tmp_path / "local/config.json").touch()
    (tmp_path / "cache/models--cached").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    return lambda line, **env: parse(*shlex.split(line), env=env)


@pytest.mark.parametrize("command", ["serve A", "check A", "tokenizer A", "serve --model A"])
@pytest.mark.parametrize(
    "model",
    [
        "org/B",
        "org/b-1.5",
        "local",
        "cached",
        "./typo",
        "/mnt/models/typo",
        "models/org/B",
        "~/typo",
        "HuggingFaceM4/Idefics3Instruct8B",
    ],
)
def test_a_model_after_a_key_is_refused_without_being_quoted(run, command, model):
    output = run(f"{command} --api_key {SECRET} {model}")
    assert "value 2 of --api-key could be a model or a key" in output
    assert "--api-key=KEY" in output
    assert SECRET not in output
    assert model not in output


@pytest.mark.parametrize(
    "line",
    [
        "serve A org/B --api-key k",
        "serve A --api-key=k org/B",
        "serve A --api-key k -- org/B",
        "serve A --api-key k --enforce-eager org/B",
        "serve A --api-key k --limit-mm-per-prompt.image 4 org/B",
        "serve A --api-key k --hf-overrides.name= org/B",
        "serve --api-key k --hf-overrides.a 1 -qfp8 -tp 1 -- A org/B",
    ],
)
def test_unambiguous_spellings_serve_both_models(run, line):
    assert [(each.model, each.api_key) for each in run(line)] == [("A", ("k",)), ("org/B", ("k",))]


@pytest.mark.parametrize("command", ["serve A", "tokenizer A", "gateway"])
@pytest.mark.parametrize(
    "keys",
    [
        "k1 k2",
        "ab/cd sk-1_2.3",
        "-k1 k2",
        "k1 ab/cd+ef /abcd/ef==",
        "k1 Zm9v/YmFy/YmF6cXV4MTIzND",
        "$ecret a$B ~nobody",
    ],
)
def test_several_keys_after_one_flag(run, command, keys):
    [settings] = run(f"{command} --api-key {keys}")
    assert settings.api_key == tuple(keys.split())


@pytest.mark.parametrize("num_bytes", [24, 32, 48])
def test_random_base64_keys_are_accepted(run, num_bytes):
    rng = random.Random(0)
    keys = [base64.b64encode(rng.randbytes(num_bytes)).decode() for _ in range(300)]
    keys.append("k" * 5000)
    [settings] = run(f"serve A --api-key {' '.join(keys)}")
    assert settings.api_key == tuple(keys)


def test_a_key_of_any_form_can_follow_an_equals_sign(run):
    [settings] = run("serve A --api-key=org/b-1 --api-key=local --api-key=--port")
    assert settings.api_key == ("org/b-1", "local", "--port")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve A --api-key org/b-1", "is a shell variable unset?"),
        ("serve A --api-key local", "is a shell variable unset?"),
        ("serve A --api-key --enforce-eager", "Is a shell variable unset?"),
        ("serve A --api-key --port=9", "Is a shell variable unset?"),
        ("serve A --api-key", "requires an argument"),
        ("serve A --api-key ''", "not empty"),
        ("serve A --api-key k ' '", "not empty"),
        ("gateway --api-key=", "not empty"),
        ("gateway --api-key k org/b-1", "could be a model or a key"),
        ("gateway --api-key '$(KEY)'", "variables are not expanded"),
        ("serve --api-key k name", "put the model before it"),
        ("decoder --served-model-name a org/B", "put the model before it"),
        ("serve A --served-model-name a local", "--served-model-name=NAME"),
        ("serve A --served-model-name a cached", "--served-model-name=NAME"),
        ("serve A --allowed-media-domains a.example local", "--allowed-media-domains=NAME"),
        ("serve A --allowed-media-domains a.example org/B", "not a host name"),
        ("serve A --allowed-media-networks 10.0.0.0/8 org/B", "--allowed-media-networks"),
    ],
)
def test_other_slips_are_refused(run, line, message):
    assert message in run(line)


def test_an_alias_is_refused_only_if_it_is_another_model_that_exists(parse, hub):
    assert "could be a model or a name" in parse("serve", "A", "--served-model-name", "a", MODEL)
    for model, names in [
        ("A", ("a", "org/alias")),
        ("A", (MODEL,)),
        (MODEL, ("a", MODEL)),
        ("/x/tiny", ("a", MODEL)),
    ]:
        [settings] = parse("serve", model, "--served-model-name", *names)
        assert settings.model_names == names


def test_a_key_is_never_looked_up_on_the_hub(parse, hub):
    assert "could be a model or a key" in parse("serve", "A", "--api-key", "k", "ab/cd")
    assert hub.requests == []


@pytest.mark.parametrize("command", ["serve A", "tokenizer A", "gateway"])
@pytest.mark.parametrize("name", ["TRIPTYCH_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("value", ["", " \n"])
def test_a_blank_variable_does_not_open_the_server(run, command, name, value):
    assert f"{name} is set but blank" in run(command, **{name: value})
    [settings] = run(f"{command} --api-key k", **{name: value})
    assert settings.api_key == ("k",)


def test_an_empty_key_is_never_accepted():
    with pytest.raises(ValueError, match="empty"):
        ApiKeys(["k", ""])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve A --api-key=k hunter2", "the word after --api-key=KEY"),
        ("serve A --api-key k --hunter2", "the one after --api-key"),
        ("serve A --api-keyhunter2", "--api-key is joined to its value"),
        ("serve A '--api-key hunter2'", "--api-key is joined to its value"),
        ("serve A --api-key:hunter2", "--api-key is joined to its value"),
        ("serve A --apikey=hunter2", "'--api-key'"),
        ("serve A -api-key hunter2", "No such option"),
        ("serve A --api-key 'hunter2 x'", "without spaces"),
        ("serve A --api-key k --prot 80", "No such option"),
        ("serve A --port --api-key=hunter2", "'--port' requires an argument"),
        ("serve A --download-dir --api-key hunter2", "'--download-dir' requires an argument"),
        ("serve A --hf-token hunter2", "set HF_TOKEN"),
        ("serve A --media-proxy http://user:hunter2/x@proxy", "percent-encoded"),
        ("serve A '--media-proxy http://user:hunter2@proxy'", "joined to its value"),
        ("serve A --otlp-traces-endpoint http://user:[hunter2]@collector", "percent-encoded"),
        ("gateway --tokenizer-address http://user:hunter2@host:1", "HOST:PORT"),
        ("gateway --api-key=k hunter2 hunter2x", "extra argument"),
        ("decoder A --api-key hunter2", "No such option"),
        ("'--api-key hunter2' serve A", "No such option"),
        ("'serve A --api-key hunter2'", "has spaces"),
        ("ask question --api-key k hunter2", "does not exist"),
        ("ask question --api-key hunter2é", "printable ASCII"),
        ("transcribe --api-key k hunter2", "Invalid value"),
        ("bench --api-key k hunter2", "Invalid value"),
    ],
)
def test_command_line_errors_show_no_secret(run, line, message):
    output = run(line)
    assert message in output
    assert SECRET not in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("api-key: hunter2: x", "line 2: mapping values are not allowed here"),
        ("api-key: hunter2\n  port: 1", "line 3: mapping values"),
        ("api-key: 'hunter2\nport: 1", "while scanning a quoted scalar at line 2"),
        ("api-key: [hunter2\nport: 1", "expected ',' or ']'"),
        ("api-key hunter2\nport: 1", "could not find expected ':'"),
        ("\tapi-key: hunter2", "line 2: found a tab"),
        ("api-key: *hunter2", "line 2: found undefined alias"),
        ("api-key: [&hunter2 a, &hunter2 b]", "duplicate anchor"),
        ("api-key: !hunter2!x y", "undefined tag handle"),
        ("api-key: !env hunter2", "not expanded"),
        ("api-key: hunter2\x00", "control character"),
        ("api-key: [[hunter2]]", "expected a key or a list"),
        ("api-key: {{ hunter2 }}", "templates are not expanded"),
        ("api-key: ${hunter2}", "variables are not expanded"),
        ("api-key: 'sk-${KEY:-hunter2}'", "variables are not expanded"),
        ("api-key: [hunter2, $KEY]", "variables are not expanded"),
        ("api-key: ' '", "not empty"),
        ("api-key: #hunter2", "api-key is blank"),
        ("api-key: hunter2\napi_key: other", "line 3: api-key is given twice"),
        ("host: a\n  api-key:hunter2", "with a space after the colon"),
        ("hf-overrides:\n  a: 1\n  api-key: hunter2", "line 4: api-key is for the whole server"),
        ("served-model-name:\n  api-key: hunter2", "api-key is for the whole server"),
        ("apikey=hunter2: 1", "apikey... is not a setting"),
        ("hf-overrides: {a: !!int hunter2}", "tagged value"),
        ("hf-token: hunter2", "set HF_TOKEN"),
        ("media-proxy: http://user:hunter2/x@proxy", "percent-encoded"),
    ],
)
def test_config_file_errors_show_no_secret(parse, config_path, text, message):
    config_path.write_text(f"models: [a]\n{text}\n")
    output = parse("serve", "--config", config_path)
    assert message in output
    assert SECRET not in output


def test_bench_does_not_show_the_password_of_its_url(run, closed_address):
    output = run(f"bench text --base-url http://user:{SECRET}@{closed_address}")
    assert f"cannot list the models at http://***@{closed_address}" in output
    assert SECRET not in output


def test_a_merged_key_is_read_as_typed(parse, config_path):
    config_path.write_text("<<: {api-key: 0123}\nmodels: [a]")
    [settings] = parse("serve", "--config", config_path)
    assert settings.api_key == ("0123",)


def test_secrets_reach_a_subprocess_by_its_environment_and_no_repr(parse):
    url = f"http://user:{SECRET}@host:1"
    settings = Settings("A", api_key=(SECRET, "org/B"), media_proxy=url, otlp_traces_endpoint=url)
    arguments = to_arguments(settings, "tokenizer")
    assert SECRET not in f"{arguments} {settings!r}"
    assert parse("tokenizer", "A", *arguments, env=to_env_vars(settings, "tokenizer")) == [settings]


def test_the_client_does_not_quote_a_key_that_it_cannot_send():
    with pytest.raises(ValueError, match=r"^api_key must be printable ASCII$"):
        Client(api_key=f"{SECRET}\nx")


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_logs_show_no_credentials(capsys, monkeypatch, log_format):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("triptych"), "level", logging.NOTSET)
    start_logging("test", "debug", log_format)
    error = OSError(f"cannot reach 'https://host/path?token={SECRET}' as hf_{SECRET * 5}")
    message = f"http://user:{SECRET}/@proxy:1 and user:{SECRET}@collector:2 failed for me@example.com"
    logging.getLogger("library").error(message, exc_info=error)
    logging.captureWarnings(False)
    output = capsys.readouterr().err
    assert "http://***@proxy:1 and ***@collector:2 failed for me@example.com" in output
    assert "https://host/path?***" in output
    assert SECRET not in output
