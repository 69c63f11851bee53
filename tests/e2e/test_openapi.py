"""Whatever our own OpenAPI document allows or forbids, no request gets a 5xx."""

import subprocess
import sys


def test_schemathesis_finds_no_server_error(pods, tmp_path):
    # With the true name, and short answers, the requests get past the gateway.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    if isinstance(case.body, dict):\n"
        "        case.body['model'] = 'model'\n"
        "        if 'completions' in case.path and case.body.get('max_tokens') is None:\n"
        "            case.body['max_tokens'] = 2\n"
    )
    options = "--seed 1 --max-examples 40 --checks not_a_server_error --phases coverage,fuzzing"
    run = subprocess.run(
        [sys.executable, "-m", "schemathesis.cli", "run", f"{pods.url}/openapi.json", *options.split()],
        env={"SCHEMATHESIS_HOOKS": str(tmp_path / "hooks.py")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert " passed" in run.stdout
