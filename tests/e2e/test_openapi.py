"""Fuzzes every route from the server's own OpenAPI document. No request, valid or not, may get a 5xx."""

import subprocess
import sys

import pytest

# With the right model name and short answers, the generated requests get past the gateway.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body["model"] = "model"
        limit = "max_output_tokens" if "responses" in case.path else "max_tokens"
        if case.path.endswith(("completions", "messages", "responses")) and case.body.get(limit) is None:
            case.body[limit] = 2
"""
OPTIONS = "--seed 1 --max-examples 40 --checks not_a_server_error --phases coverage,fuzzing"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(pods, tmp_path):
    hooks = tmp_path / "hooks.py"
    hooks.write_text(HOOKS)
    result = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", "run", f"{pods.url}/openapi.json", *OPTIONS.split()],
        env={"SCHEMATHESIS_HOOKS": str(hooks)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
