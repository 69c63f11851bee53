"""Servers of SigLIP, e5 and a decoder that pools; other libraries as oracle and client; and the examples."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import yaml

from support import image_files, pooling
from support.models import CROSS_ENCODER, E5, MINILM, SIGLIP
from support.pooling import TEXTS, PoolingStages, assert_same_directions
from support.processes import Serve, eventually, run_triptych
from support.programs import require_clients, run_example
from triptych.client import image, message

pytestmark = pytest.mark.slow


def image_part(png):
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(png).decode()},
    }


def test_sentence_transformers_agrees_and_coheres_clients_work(server):
    texts = [*TEXTS, "Many words make a long text. " * 100]
    arguments = json.dumps([server.url, CROSS_ENCODER, [MINILM, E5], texts])
    command = [require_clients() / "bin/python", Path(__file__).with_name("run_libraries.py"), arguments]
    expected = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert_same_directions(server.client().embed(texts, truncate_prompt_tokens=-1), expected[MINILM])
    scores = server.client(1).score(texts[1], texts, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(scores, expected[CROSS_ENCODER], atol=1e-3)
    assert expected["v1"] == expected["v2"] == [np.argmax(scores[:-1])]
    with Serve(E5) as e5_server:
        assert_same_directions(e5_server.client().embed(texts, truncate_prompt_tokens=-1), expected[E5])


def test_the_grpc_example_puts_the_answer_first(server):
    documents = ["Bread needs yeast.", "The Louvre is in Paris."]
    output = run_example(
        "grpc_rerank.py", "Where is the Louvre?", *documents, "--address", server.grpc_address(1)
    )
    assert [line.split(maxsplit=1)[1] for line in output.splitlines()] == documents[::-1]


def test_siglip_finds_pictures_by_a_text(tmp_path):
    for color in ("red", "green", "blue"):
        (tmp_path / f"{color}.png").write_bytes(image_files.circle(color))
    (tmp_path / "damaged.png").write_bytes(image_files.circle("red")[:200])
    with Serve(SIGLIP) as server:
        output = run_example(
            "search_pictures.py", tmp_path, "a green circle", "--base-url", f"{server.url}/v1"
        )
        assert output.splitlines()[0].endswith("green.png")
        assert len(output.splitlines()) == 3

        part = image_part(image_files.circle("blue"))
        body = server.http.post(
            "/v1/embeddings", json={"messages": [{"role": "user", "content": [part]}]}
        ).json()
        assert body["usage"]["prompt_tokens_details"] == {"cached_tokens": 1}
        result = run_triptych("embed", "--image", ".", "--address", server.address, cwd=tmp_path)
        by_file = {each["file"]: each for each in map(json.loads, result.stdout.splitlines())}
        assert by_file["blue.png"]["embedding"] == body["data"][0]["embedding"]
        assert by_file["damaged.png"]["error"]

        both = [{"content": [part]}, {"content": [part, {"type": "text", "text": "a"}]}]
        error = server.http.post("/v1/embeddings", json={"input": both}).json()["error"]
        assert error["message"].startswith("input[1]: this model embeds either one picture or text")


def test_texts_are_spread_over_replicas_and_outlive_one():
    texts = [f"text {index} " * 60 for index in range(400)]
    with Serve(MINILM, "--encoder-replicas", 2, "--threads", 1) as server, ThreadPoolExecutor(1) as pool:
        eventually(lambda: server.metric_total("triptych_usable_replicas") == 2)
        expected = server.client().embed(texts[:20], cache_salt="first")
        assert min(server.metric_values("triptych_encoder_cache_lookups_total", result="miss")) > 1
        vectors = pool.submit(server.client().embed, texts)
        eventually(lambda: server.counters("encoder")["texts_in_flight"] > 200)
        server.service_processes("encoder")[0].kill()
        assert vectors.result()[:20] == expected
        assert server.metric_total("triptych_failovers_total") > 0


def test_a_decoder_embeds_and_reranks_images(cpu_kernels, tmp_path):
    folder = pooling.save_qwen3_vl(tmp_path)
    as_reranker = {"architectures": ["Qwen3VLForSequenceClassification"], "classifier_from_token": ["n", "y"]}
    models = [
        {"model": str(folder), "served-model-name": "embedder", "runner": "pooling"},
        {"model": str(folder), "served-model-name": "reranker", "hf-overrides": as_reranker},
    ]
    (tmp_path / "server.yaml").write_text(
        yaml.safe_dump({"models": models, "kv-cache-memory-bytes": "16MiB"})
    )
    png = image_files.circle("red")
    inputs = [*TEXTS, message("user", image(png), "a circle")]
    with Serve("--config", tmp_path / "server.yaml") as server:
        expected = PoolingStages(folder, cpu_kernels, runner="pooling").embed(inputs).tolist()
        # The second time, the prefix cache has most of each prompt.
        assert server.client().embed(inputs) == server.client().embed(inputs) == expected
        body = server.http.post(
            "/rerank", json={"query": "red", "documents": [{"content": [image_part(png)]}]}
        ).json()
        [score] = PoolingStages(folder, cpu_kernels, hf_overrides=as_reranker).score("red", image(png))
        assert body["results"] == [
            {"index": 0, "relevance_score": score, "document": {"multi_modal": [image_part(png)]}}
        ]
        server.assert_left_clean()
