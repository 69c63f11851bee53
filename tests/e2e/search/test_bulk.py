"""`triptych run-batch`, `embed` and `bench` on a server of an embedder and a reranker."""

import json

import pytest

from support.models import E5, MINILM
from support.processes import Command, eventually, free_port, has_exited, run_triptych


def request(custom_id, url="/v1/embeddings", **body):
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_batch(server, folder):
    return run_triptych(
        "run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--base-url", server.url, cwd=folder
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", pytest.param("utf-16", marks=pytest.mark.slow)])
def test_a_windows_file_runs_and_each_bad_line_gets_an_error(server, tmp_path, encoding):
    lines = [
        request("embed", input="café\u2028au lait"),
        "",
        "{not json",
        request("rerank", "/v2/rerank", query="a", documents=["a", "b"]),
        request("embed", input="the same custom_id"),
        request("empty", input=""),
        request("elsewhere", "http://127.0.0.1:1/v1/embeddings", input="a"),
        request("stream", "/v1/completions", prompt="a", stream=True),
    ]
    (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    assert run_batch(server, tmp_path).returncode == 0
    results = read_results(tmp_path / "out.jsonl")
    bodies = {each["custom_id"]: each["response"]["body"] for each in results if not each["error"]}
    assert [bodies["embed"]["data"][0]["embedding"]] == server.client().embed("café\u2028au lait")
    assert len(bodies["rerank"]["results"]) == 2
    errors = sorted((each["error"]["message"][:27], each["custom_id"]) for each in results if each["error"])
    assert errors == [
        ("input[0]: it is empty", "empty"),
        ("line 3: it is not JSON: Exp", None),
        ('line 5: its custom_id "embe', None),
        ("line 7: its url must be one", "elsewhere"),
        ("line 8: a batch cannot stre", "stream"),
    ]


@pytest.mark.slow
def test_a_killed_run_goes_on_and_answers_each_request_once(server, tmp_path):
    lines = [request(f"r{index}", input=f"text {index} " * 20) for index in range(600)]
    (tmp_path / "in.jsonl").write_text("\n".join(["bad line", *lines]))
    output = tmp_path / "out.jsonl"
    output.touch()
    for num_lines in (50, 250):
        with Command(
            "run-batch", "-i", "in.jsonl", "-o", output, "--base-url", server.url, cwd=tmp_path
        ) as run:
            eventually(lambda: output.read_bytes().count(b"\n") > num_lines)  # noqa: B023
            run.process.kill()
            run.process.wait()
        # As if the kill had come in the middle of a write.
        output.write_bytes(output.read_bytes()[:-100])
    assert "in an earlier run" in run_batch(server, tmp_path).stderr
    custom_ids = [each["custom_id"] for each in read_results(output)]
    assert sorted(custom_ids, key=str) == sorted([None, *(f"r{index}" for index in range(600))], key=str)


@pytest.mark.slow
def test_run_batch_starts_its_own_server_which_ends_with_it(tmp_path):
    (tmp_path / "in.jsonl").write_text(
        "\n".join(request(index, input=f"text {index}") for index in range(500))
    )
    arguments = ["run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--model", MINILM, "-q", "int8"]
    with Command(*arguments, cwd=tmp_path) as run:
        run.wait_for("serving on")
        services = run.process.children()
        run.process.kill()
    eventually(lambda: all(map(has_exited, services)))
    assert run_triptych(*arguments, cwd=tmp_path).returncode == 0
    assert [each["error"] for each in read_results(tmp_path / "out.jsonl")] == [None] * 500
    with_another_model = run_triptych(*arguments[:5], "--model", E5, cwd=tmp_path)
    assert "model has changed" in with_another_model.stderr


@pytest.mark.slow
def test_run_batch_says_when_no_server_answers(tmp_path):
    (tmp_path / "in.jsonl").write_text(request("a", input="a"))
    url = f"http://127.0.0.1:{free_port()}"
    result = run_triptych("run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--base-url", url, cwd=tmp_path)
    assert (result.returncode, f"no server answers at {url}" in result.stderr) == (1, True)


def test_embed_writes_a_line_for_each_text_and_fails_only_the_bad_ones(server, tmp_path):
    (tmp_path / "texts.txt").write_bytes(b"one\r\n\r\ncaf\xe9\r\n" + b"word " * 300)
    result = run_triptych("embed", "two", "-i", "texts.txt", "--address", server.address, cwd=tmp_path)
    assert result.returncode == 1
    by_line = {each.get("line"): each for each in map(json.loads, result.stdout.splitlines())}
    assert [by_line[1]["embedding"], by_line[None]["embedding"]] == server.client().embed(["one", "two"])
    assert "not UTF-8" in by_line[3]["error"]["message"]
    assert "302 tokens" in by_line[4]["error"]["message"]


@pytest.mark.slow
def test_bench_counts_embeddings(server):
    flags = f"embed --base-url {server.url} --model {MINILM} --num-prompts 10 --batch-size 4 --json -"
    metrics = json.loads(run_triptych("bench", *flags.split()).stdout)
    assert metrics["completed"] == 3
    assert metrics["embeddings_per_s"] * metrics["duration_s"] == pytest.approx(10)
