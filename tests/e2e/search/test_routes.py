"""The embedding, score and rerank routes and their gRPC calls, on real weights."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.collector import traceparent
from support.models import CROSS_ENCODER, MINILM
from triptych.client import AsyncClient

QUERY = "What is the capital of France?"
DOCUMENTS = ["Bread needs yeast.", "Paris is the capital of France.", "Lyon is a city in France."]
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def embed(server, **body):
    response = server.http.post("/v1/embeddings", json=body)
    assert response.status_code == 200, response.text
    return [entry["embedding"] for entry in response.json()["data"]]


def test_no_decoder_is_started(server):
    assert len(server.service_processes("encoder")) == 2
    assert server.service_processes("decoder") == []


def test_every_form_of_input_and_output_gives_the_same_vector(server):
    response = server.openai.embeddings.create(model=MINILM, input=[QUERY, *DOCUMENTS])
    vectors = [entry.embedding for entry in response.data]
    assert np.argmax(np.array(vectors[1:]) @ vectors[0]) == 1
    tokens = server.http.post("/tokenize", json={"prompt": QUERY}).json()["tokens"]
    messages = [{"role": "user", "content": QUERY}]
    for index, form in enumerate(
        [{"input": QUERY}, {"input": tokens}, {"input": [tokens]}, {"messages": messages}]
    ):
        assert embed(server, **form, cache_salt=str(index)) == vectors[:1]
    assert server.client().embed([QUERY, *DOCUMENTS]) == vectors
    [short] = embed(server, input=QUERY, dimensions=32)
    np.testing.assert_allclose(short, vectors[0][:32] / np.linalg.norm(vectors[0][:32]), atol=1e-6)


def test_requests_share_passes_and_keep_their_bits(server):
    texts = [f"text {index} " * (1 + index % 9) for index in range(64)]
    expected = embed(server, input=texts, cache_salt="whole")
    batches_before = server.counters("encoder")["batches"]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda text: embed(server, input=text)[0], texts)) == expected
    assert server.counters("encoder")["batches"] - batches_before < len(texts)


def test_a_repeated_text_comes_from_the_cache_under_its_own_salt(server):
    def usage(salt):
        return server.http.post("/v1/embeddings", json={"input": "one two", "cache_salt": salt}).json()[
            "usage"
        ]

    assert [usage(salt)["prompt_tokens_details"]["cached_tokens"] for salt in "aab"] == [0, 4, 0]
    assert usage("a")["prompt_tokens"] == 4


def test_an_answer_above_grpcs_message_limit_arrives_whole(server):
    vectors = server.client().embed(["a", "b", "c"] * 1000)
    assert vectors == vectors[:3] * 1000


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_orders_the_documents_with_the_reranker_by_default(server, route):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[1]}, DOCUMENTS[2]]
    body = server.http.post(route, json={"query": QUERY, "documents": documents, "top_n": 2}).json()
    assert body["model"] == CROSS_ENCODER
    assert [result["document"]["text"] for result in body["results"]] == DOCUMENTS[1:]
    ranking = [(result["index"], result["relevance_score"]) for result in body["results"]]
    assert ranking == server.client(1).rerank(QUERY, DOCUMENTS, top_n=2)


async def test_score_takes_vllms_names_and_an_embedder_gives_cosines(server):
    def scores(route, **body):
        return [entry["score"] for entry in server.http.post(route, json=body).json()["data"]]

    async with AsyncClient(server.grpc_address(1)) as client:
        expected = await client.score(QUERY, DOCUMENTS)
    assert scores("/score", text_1=QUERY, text_2=DOCUMENTS) == expected
    assert scores("/v1/score", queries=[QUERY] * 3, documents=DOCUMENTS) == expected
    assert (
        scores("/score", queries=QUERY, documents=DOCUMENTS[1] + " More.", max_tokens_per_doc=7)
        == expected[1:2]
    )
    async with AsyncClient(server.address) as client:
        query, *documents = await client.embed([QUERY, *DOCUMENTS])
    cosines = scores("/score", model=MINILM, data_1=QUERY, data_2=DOCUMENTS)
    np.testing.assert_allclose(cosines, np.array(documents) @ query, atol=1e-6)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/v1/embeddings", {"input": []}, "input: there must be at least one"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input[1]: it is empty"),
        ("/v1/embeddings", {"input": [[1], []]}, "input[1]: it is empty"),
        ("/v1/embeddings", {"input": ["a", "word " * 255]}, "input[1]: it has 257 tokens"),
        ("/v1/embeddings", {"input": [[30522]]}, "input[0]: token 30522 is outside"),
        ("/v1/embeddings", {"input": [{"txt": "a"}]}, "input[0]: give a string"),
        (
            "/v1/embeddings",
            {"input": "a", "dimensions": 385},
            "dimensions: must be from 1 to this model's 384",
        ),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "input[0]: even truncated"),
        (
            "/v1/embeddings",
            {"messages": [{"role": "user", "content": [PICTURE]}]},
            "messages[0].content[0]: this",
        ),
        ("/v1/embeddings", {"input": "a", "model": CROSS_ENCODER}, "is a reranker; use /v1/rerank"),
        ("/v1/completions", {"prompt": "a"}, "is an embedding model; use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "use /v1/embeddings"),
        ("/rerank", {"query": "", "documents": ["a"]}, "query: it is empty"),
        (
            "/rerank",
            {"query": "a", "documents": ["a", "b " * 600]},
            "documents[1]: with the query it has 604",
        ),
        (
            "/rerank",
            {"query": "a", "documents": [{"content": [PICTURE]}]},
            "documents[0].content[0]: this model",
        ),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1: give one, or one for each"),
    ],
)
def test_a_bad_request_is_refused_by_name_before_the_encoder_sees_it(server, route, body, message):
    before = server.counters("encoder")
    response = server.http.post(route, json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    assert server.counters("encoder") == before


def test_a_request_is_traced_and_counted(server, collector):
    tokens_before = server.metric_total("vllm:prompt_tokens_total")
    server.http.post("/v1/embeddings", json={"input": "a traced text"}, headers=traceparent("e1" * 16))
    names = ["POST /v1/embeddings", f"embeddings {MINILM}", "triptych.internal.v1.EncoderService/EncodeTexts"]
    spans = collector.wait_for_spans("e1" * 16, names)
    assert len({collector.service_names[span.span_id] for span in spans}) == 3
    assert server.metric_total("vllm:prompt_tokens_total") == tokens_before + 5
