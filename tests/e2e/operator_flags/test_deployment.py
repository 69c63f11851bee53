"""The flags that let the server take vLLM's place behind a proxy."""


def test_routes_answer_with_and_without_the_root_path(server):
    assert "/llm/openapi.json" in server.http.get("/docs").text
    assert server.post("/llm/tokenize", json={"prompt": "Hi"}).json()["count"] == 1
    assert server.post("/tokenize", json={"prompt": "Hi"}).json()["count"] == 1


def test_vllm_flag_that_has_no_effect_is_reported(server):
    assert "--trust-remote-code is ignored" in server.output
