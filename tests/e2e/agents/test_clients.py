"""Each client, on its default settings, asks about a picture and runs a tool loop of two turns."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support import image_files
from support.programs import require_clients
from support.scripted_model import ANSWER

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "client",
    [
        "openai_chat",
        "openai_responses",
        "anthropic_messages",
        "openai_agents",
        "pydantic_ai_chat",
        "pydantic_ai_responses",
        "pydantic_ai_messages",
        "langchain_chat",
        "langchain_responses",
        "litellm_chat",
        "litellm_messages",
    ],
)
def test_picture_and_tool_loop(server, client, tmp_path):
    picture = tmp_path / "circle.png"
    picture.write_bytes(image_files.circle("red"))
    variables = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "unused",
        # These keep the clients from calling their makers.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    command = [require_clients() / "bin/python", Path(__file__).with_name("run_client.py"), client, picture]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    description, answer, cities = json.loads(result.stdout.splitlines()[-1])
    assert "red" in description.lower()
    assert (answer, cities) == (ANSWER, ["Paris"])
    assert "unknown field" not in server.output
