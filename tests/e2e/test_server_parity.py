"""Each parity case through a server on two ranks, in small chunks and under its makers' own flags."""

import json
import shlex

import pytest

from support.cases import CASES
from support.processes import Serve
from support.recommended_commands import RECOMMENDED_FLAGS
from support.server_parity import PROMPTS, generate_cold_and_warm, max_logprob_error

pytestmark = pytest.mark.slow

SERVED_ELSEWHERE = ("aria", "deepseek", "qwen2")
"""The families that test_vllm_commands.py serves."""
# The last value of a flag counts, so these replace the makers' own.
SMALL_MACHINE = "--host 127.0.0.1 -tp 2 --max-num-batched-tokens 23 --max-model-len 2048 --threads 1"


def recommended_flags(folder):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    return next((flags[0] for name, flags in RECOMMENDED_FLAGS.items() if model_type.startswith(name)), "")


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(SERVED_ELSEWHERE)])
def test_mixed_batches_match_the_oracle_cold_and_warm(folders, name):
    folder = folders[name]
    with Serve(folder, *shlex.split(f"{recommended_flags(folder)} {SMALL_MACHINE}")) as server:
        outputs = generate_cold_and_warm(server, PROMPTS)
        assert "Traceback" not in server.output
    assert max_logprob_error(outputs, CASES[name].oracle(folder)) < 1e-3
