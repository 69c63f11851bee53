"""A start survives a busy hub, and without the hub it needs only the files that it reads."""

import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import constants

from support.hub import CUT, DROP, MODEL, shard_by_stage
from support.processes import fake_hub
from triptych.checkpoints.hub import fetch_weights, open_checkpoint
from triptych.core.errors import StartupError
from triptych.core.settings import DECODER, ENCODER, Settings
from triptych.kernels.reference import ReferenceKernels
from triptych.models.planning.inspection import open_and_check
from triptych.models.registry import open_family
from triptych.tokenizer.loading import load_served_model

SETTINGS = Settings(MODEL, device="cpu", kv_cache_memory_bytes=1 << 20)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds of each wait between attempts, none of which takes any time."""
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


def first_start():
    checkpoint = open_checkpoint(MODEL)
    assert checkpoint.tensors
    fetch_weights(checkpoint)
    return checkpoint.folder


def load_tokenizer(settings=SETTINGS):
    return load_served_model(open_family(settings, weights=False), settings)


def assert_same_files(snapshot, hub):
    assert {file.name: file.read_bytes() for file in snapshot.iterdir()} == {
        file.name: file.read_bytes() for file in hub.folder.iterdir()
    }


@pytest.mark.parametrize("kind", ["lookup", "tree", "config", "header", "metadata", "weights"])
@pytest.mark.parametrize("fault", [(429, {"Retry-After": "7"}), (503, {}), DROP], ids=["429", "503", "drop"])
def test_one_failure_of_any_request_is_retried(hub, waits, caplog, kind, fault):
    hub.faults[kind] = [fault]
    assert_same_files(first_start(), hub)
    assert hub.faults[kind] == []
    if fault != DROP:
        assert waits == [7 if fault[0] == 429 else 1]
        assert f"the hub answered {fault[0]}" in caplog.text


@pytest.mark.parametrize("kind", ["header", "weights"])
def test_a_body_that_breaks_off_is_fetched_again(hub, kind):
    hub.faults[kind] = [CUT]
    assert_same_files(first_start(), hub)
    assert hub.faults[kind] == []


def test_the_wait_may_be_a_date_or_the_hubs_rate_limit(hub, waits):
    date = formatdate(time.time() + 100, usegmt=True)
    limit = '"api";r=0;t=55'
    hub.faults["lookup"] = [
        (429, {"Retry-After": date}),
        (429, {"RateLimit": limit}),
        (429, {"Retry-After": "?"}),
    ]
    first_start()
    assert waits == [pytest.approx(90, abs=10), 55, 4]


@pytest.mark.parametrize(
    ("kind", "fault", "expected_waits", "message"),
    [
        ("lookup", (500, {}), [1, 2, 4, 8, 16], "answered 500"),
        ("lookup", DROP, [1, 2, 4], "disconnected"),
        ("header", (429, {"Retry-After": "250"}), [250, 250], "model.safetensors .* 429"),
        ("weights", (429, {"Retry-After": "86400"}), [], "a wait of 86400 s"),
        ("lookup", (404, {"X-Error-Code": "RepoNotFound"}), [], "no such folder or hub model"),
    ],
)
def test_retries_are_bounded(hub, waits, kind, fault, expected_waits, message):
    hub.faults[kind] = [fault] * 20
    with pytest.raises(StartupError, match=message):
        first_start()
    assert waits == expected_waits


def test_a_hub_that_never_answers_times_out(use_endpoint, monkeypatch):
    class Silent(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(1)  # Returns when the client hangs up.

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
    with fake_hub(Silent) as variables:
        use_endpoint(variables["HF_ENDPOINT"])
        with pytest.raises(StartupError, match="timed out"):
            first_start()


def test_a_busy_hub_is_waited_for_only_if_the_cache_lacks_something(hub, waits):
    snapshot = first_start()
    hub.faults["lookup"] = [(429, {"Retry-After": "7"})] * 2
    assert first_start() == snapshot
    assert waits == []
    (snapshot / "generation_config.json").unlink()
    assert_same_files(first_start(), hub)
    assert waits == [7]


@pytest.mark.parametrize(
    "is_offline", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["offline", "unreachable"]
)
def test_files_that_nothing_reads_may_be_missing(hub, use_endpoint, closed_address, waits, is_offline):
    unread = ["LICENSE.txt", "trainer_state.json", "merges.txt"]
    for name in unread:
        # Files with the same bytes would wait for each other's lock in the cache.
        (hub.folder / name).write_text(name)
    snapshot = first_start()
    for name in unread:
        (snapshot / name).unlink(missing_ok=True)
    use_endpoint(None if is_offline else f"http://{closed_address}")
    assert load_tokenizer().chat
    family, _ = open_and_check(SETTINGS, DECODER)
    assert family.checkpoint.folder == snapshot
    assert waits == []


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        # These are read after the tokenizer, which takes a second to load.
        pytest.param("generation_config.json", marks=pytest.mark.slow),
        pytest.param("chat_template.jinja", marks=pytest.mark.slow),
        pytest.param("preprocessor_config.json", marks=pytest.mark.slow),
        pytest.param("processor_config.json", marks=pytest.mark.slow),
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_missing_file_that_changes_answers_is_named(hub, use_endpoint, name):
    if not (hub.folder / name).exists():
        (hub.folder / name).write_text("{}")
    snapshot = first_start()
    (snapshot / name).unlink()
    use_endpoint(None)
    # `triptych serve` gives its stages the folder.
    for model in (MODEL, str(snapshot)):
        with pytest.raises(StartupError, match=f" {name}"):
            load_tokenizer(Settings(model))


@pytest.mark.slow
def test_the_tokenizer_needs_no_weights_and_missing_ones_are_named(hub, use_endpoint):
    (first_start() / "model.safetensors").unlink()
    use_endpoint(None)
    assert load_tokenizer().chat
    with pytest.raises(StartupError, match=r"model\.safetensors is not cached.*HF_HUB_OFFLINE"):
        open_and_check(SETTINGS, DECODER)


@pytest.mark.parametrize(("stage", "other_stage"), [(ENCODER, DECODER), (DECODER, ENCODER)])
def test_a_stage_needs_only_its_own_shards(hub, use_endpoint, caplog, stage, other_stage):
    shard_by_stage(hub.folder)
    family, _ = open_and_check(SETTINGS, stage)
    snapshot = family.checkpoint.folder
    assert {file.stem for file in snapshot.glob("*.safetensors")} == {stage, "both"}

    use_endpoint(None)
    for file in [*snapshot.glob("tokenizer*"), *snapshot.glob("*processor*"), *snapshot.glob("chat*")]:
        file.unlink()
    family, _ = open_and_check(SETTINGS, stage)
    if stage == ENCODER:
        family.load_tower(family.towers[0], ReferenceKernels(), 8)
    else:
        family.load_language_model(ReferenceKernels(), 8)
    assert "not expected" not in caplog.text
    with pytest.raises(StartupError, match=f"{other_stage}.safetensors is not cached"):
        open_and_check(SETTINGS, other_stage)


def test_errors_quote_neither_the_token_nor_the_endpoints_password(hub, use_endpoint, monkeypatch):
    endpoint = constants.ENDPOINT
    use_endpoint(endpoint.replace("//", "//user:hunter2@"))
    hub.faults["lookup"] = [(403, {})]
    with pytest.raises(StartupError, match="403") as forbidden:
        first_start()

    use_endpoint(endpoint)
    monkeypatch.setenv("HF_TOKEN", "hunter2\x0bx")
    with pytest.raises(StartupError, match="Illegal header") as illegal:
        first_start()
    assert "hunter2" not in f"{forbidden.value} {illegal.value}"
