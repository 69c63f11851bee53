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


def test_models_list_their_inputs_and_tasks(server):
    vision, speech = server.openai.models.list()
    assert (vision.inputs, vision.tasks) == (["text", "image", "video", "file"], ["generate"])
    assert (speech.inputs, speech.tasks, speech.grpc_port) == (
        ["audio"],
        ["transcribe"],
        server.grpc_port + 1,
    )


def test_the_page_is_served_under_a_strict_policy(server):
    response = server.http.get("/")
    assert "<title>Triptych</title>" in response.text
    assert response.headers["content-security-policy"].startswith("default-src 'none'")
    assert server.http.get("/playground/..%2Froutes.py").status_code == 404
