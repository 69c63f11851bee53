"""What the server says about itself: its startup log, its models and its version."""

from importlib.metadata import version

from support.models import SMOLVLM, WHISPER

STARTUP_PHASES = [
    "finding",
    "loading the tower",
    "loading the language model",
    "loading the tokenizer",
    "warm-up request",
]


def test_startup_log_names_its_phases_and_ends_with_the_addresses(server):
    *earlier_lines, last_line = server.startup_output.splitlines()
    for phase in STARTUP_PHASES:
        assert any(phase in line for line in earlier_lines)
    assert last_line.startswith(f"Ready: OpenAI API at {server.url}/v1, gRPC at {server.address} ({SMOLVLM})")


def test_health_probes_are_not_logged(server):
    before = server.output
    for _ in range(3):
        assert server.is_healthy()
    assert server.output == before


def test_models(server):
    assert [model.id for model in server.openai.models.list()] == [SMOLVLM, WHISPER]
    assert server.openai.models.retrieve(WHISPER).max_model_len == 448


def test_version(server):
    assert server.http.get("/version").json() == {"version": version("triptych")}
