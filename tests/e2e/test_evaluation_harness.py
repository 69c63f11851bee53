"""lm-evaluation-harness scores a multiple-choice task through /v1/completions as it does on transformers."""

import json
import os
import subprocess

import pytest
import yaml

from support.models import SMOLLM, folder_of
from support.processes import Serve
from support.programs import require_clients

pytestmark = pytest.mark.slow
QUESTIONS = [
    ("The capital of France is", ["Rome", "Paris", "a kind of cheese"], 1),
    ("Water freezes at zero degrees", ["Celsius.", "Fahrenheit.", "north."], 0),
    ("Two plus two equals", ["three", "four", "twenty-two"], 1),
    ("A café serves", ["gravel and nails", "crème brûlée", "咖啡"], 1),
    ("The opposite of hot is", ["cold.", "warm.", "hot."], 0),
    ("Dogs say", ["moo", "quack", "woof"], 2),
]


def evaluate(folder, backend, model_args):
    """Returns the accuracy, and each choice's log-likelihood and whether it is the greedy continuation."""
    output = folder / backend
    command = [require_clients() / "bin/lm_eval", "--model", backend, "--model_args", model_args]
    command += ["--tasks", "quiz", "--include_path", folder, "--device", "cpu", "--batch_size", "4"]
    command += ["--log_samples", "--output_path", output]
    variables = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    [results] = output.rglob("results_*.json")
    [samples] = output.rglob("samples_*.jsonl")
    choices = [
        each for line in samples.read_text().splitlines() for each in json.loads(line)["filtered_resps"]
    ]
    accuracy = json.loads(results.read_text())["results"]["quiz"]["acc,none"]
    return accuracy, [float(score) for score, _ in choices], [is_greedy for _, is_greedy in choices]


def test_scores_equal_those_on_transformers(tmp_path):
    lines = [json.dumps(dict(zip(("text", "choices", "label"), each, strict=True))) for each in QUESTIONS]
    (tmp_path / "quiz.jsonl").write_text("\n".join(lines))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }
    (tmp_path / "quiz.yaml").write_text(yaml.safe_dump(task))
    folder = folder_of(SMOLLM)
    accuracy, scores, are_greedy = evaluate(tmp_path, "hf", f"pretrained={folder},dtype=float32")
    with Serve(SMOLLM, "--dtype", "float32", "--kv-cache-memory-bytes", "128MiB") as server:
        model_args = f"model={SMOLLM},tokenizer={folder},base_url={server.url}/v1/completions"
        served = evaluate(tmp_path, "local-completions", model_args)
    assert served == (accuracy, pytest.approx(scores, abs=1e-3), are_greedy)
    assert accuracy > 0.5
