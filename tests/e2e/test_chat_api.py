"""OpenAI's and vLLM's parameters, through the official client."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import psutil
import pydantic
import pytest
import torch
import transformers

from support import pictures
from support.oracle import ChatOracle
from support.processes import eventually, image_part, user
from support.programs import require_program
from triptych.client import image, message

HELLO = {"model": "model", "messages": [user("Hello")], "temperature": 0, "max_tokens": 12}
END, CLOSING_BRACE = 49279, 109
CITY = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "size": {"enum": ["large", "small"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "describe", "description": "Of a city", "parameters": CITY}},
    {"type": "function", "function": {"name": "ring"}},
]


@pytest.fixture(scope="module")
def oracle(tiny_idefics3):
    return ChatOracle(tiny_idefics3)


@pytest.fixture(scope="module")
def tokenizer(tiny_idefics3):
    return transformers.AutoTokenizer.from_pretrained(tiny_idefics3)


def chat(pods, **changes):
    return pods.openai.chat.completions.create(**HELLO | changes)


def text(pods, **changes):
    return chat(pods, **changes).choices[0].message.content


def streamed(pods, **changes):
    """The answer as the client's own helper puts it together."""
    with pods.openai.chat.completions.stream(**HELLO | changes) as stream:
        return stream.until_done().current_completion_snapshot


def tokens(pods, **sampling):
    with pods.client() as client:
        pieces = client.generate("Hello", **{"temperature": 0, "max_tokens": 12} | sampling)
        return [token for piece in pieces for token in piece.token_ids]


def test_seeded_choices_are_independent_and_the_same_streamed(pods):
    options = {"n": 3, "seed": 7, "temperature": 1}
    whole = chat(pods, **options)
    answers = [(each.message.content, each.finish_reason) for each in whole.choices]
    assert answers == [(each.message.content, "length") for each in streamed(pods, **options).choices]
    assert len(set(answers)) == 3
    assert answers[0][0] == text(pods, **options | {"n": 1})
    assert whole.usage.completion_tokens == 36


def test_logprobs_are_those_of_transformers(pods, oracle, tokenizer):
    picture = pictures.noise(7)
    asked = {"messages": [user(image_part(picture), "Hello")], "logprobs": True, "top_logprobs": 5}
    inputs = oracle.inputs([message("user", image(picture, detail="low"), "Hello")])
    expected = oracle.model.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    best = torch.cat(expected.logits).log_softmax(1).topk(5)
    for answer in (chat(pods, **asked), streamed(pods, **asked)):
        content = answer.choices[0].logprobs.content
        values = torch.tensor([[top.logprob for top in each.top_logprobs] for each in content])
        torch.testing.assert_close(values, best.values, atol=1e-4, rtol=0)
        assert [each.logprob for each in content] == [each.top_logprobs[0].logprob for each in content]
        assert [each.token for each in content] == tokenizer.batch_decode(best.indices[:, :1])


def test_a_character_split_over_tokens_is_whole_in_deltas_and_raw_in_logprobs(pods):
    forced = {"structured_outputs": {"choice": ["🦩龘"]}}
    choices = [chunk.choices[0] for chunk in chat(pods, logprobs=True, stream=True, extra_body=forced)]
    spelled = [bytes(each.bytes) for choice in choices if choice.logprobs for each in choice.logprobs.content]
    assert "".join(choice.delta.content or "" for choice in choices) == "🦩龘" == b"".join(spelled).decode()
    assert len(spelled) > 2


def test_penalties(pods, oracle):
    [first] = tokens(pods, max_tokens=1)
    inputs = oracle.inputs([message("user", "Hello")])
    options = {"max_new_tokens": 12, "do_sample": False, "repetition_penalty": 0.2}
    expected = oracle.model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :].tolist()
    assert tokens(pods, repetition_penalty=0.2) == expected != tokens(pods)

    bias = {"logit_bias": {first: 12}, "max_tokens": 20}
    assert tokens(pods, **bias).count(first) == 20 > tokens(pods, **bias, frequency_penalty=2).count(first)


def test_what_ends_an_answer(pods, tokenizer):
    plain, ending = tokens(pods), {"logit_bias": {END: 100}}
    assert tokens(pods, stop_token_ids=[plain[3]]) == plain[:4]
    assert text(pods, extra_body={"stop_token_ids": [plain[3]]}) == tokenizer.decode(plain[:3])
    assert text(pods, **ending) == ""
    assert text(pods, **ending, extra_body={"min_tokens": 5}) == tokenizer.decode(plain[:5])
    assert text(pods, max_completion_tokens=2) == tokenizer.decode(plain[:2])
    shown = {"ignore_eos": True, "skip_special_tokens": False}
    assert text(pods, **ending, extra_body=shown) == "<end_of_utterance>" * 12

    stop = tokenizer.decode(plain[4:6])[1:-1]
    before = text(pods).partition(stop)[0]
    assert text(pods, stop=stop) == streamed(pods, stop=[stop]).choices[0].message.content == before
    assert text(pods, stop=stop, extra_body={"include_stop_str_in_output": True}) == before + stop


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"min_p": 1}])
def test_vllms_filters_reach_the_sampler(pods, narrowing):
    hot = {"temperature": 5, "seed": 1}
    assert text(pods, **hot, extra_body=narrowing) == text(pods) != text(pods, **hot)


def test_cached_tokens_are_reported_and_a_salt_keeps_them_apart(pods):
    def cached(salt):
        answer = chat(pods, messages=[user(" salted" * 200)], max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [bool(cached(salt)) for salt in ("a", "a", "b")] == [False, True, False]


def test_a_request_may_set_only_safe_processor_keys(pods):
    def size(**settings):
        question = [user(image_part(pictures.noise(8), "auto"))]
        return chat(pods, messages=question, extra_body={"mm_processor_kwargs": settings}).usage.prompt_tokens

    assert size(do_image_splitting=False) < size(size={"longest_edge": 192}) < size()
    with pytest.raises(openai.BadRequestError, match="mm_processor_kwargs: cannot use image_mean"):
        size(image_mean=[0, 0, 0])


def test_completions_continue_texts_and_tokens(pods, oracle, tokenizer):
    def complete(prompt, **options):
        return pods.openai.completions.create(model="model", prompt=prompt, temperature=0, **options)

    prompts = ["Once upon", "The end"]
    token_ids = tokenizer(prompts).input_ids
    expected = [
        tokenizer.decode(oracle.model.generate(torch.tensor([each]), max_new_tokens=16)[0, len(each) :])
        for each in token_ids
    ]
    assert [each.text for each in complete(prompts, n=2).choices] == [expected[0]] * 2 + [expected[1]] * 2
    assert [each.text for each in complete(token_ids).choices] == expected
    chunks = complete(prompts[0], stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompts[0] + expected[0]
    short = complete(prompts[0], extra_body={"max_completion_tokens": 2, "logprobs": False})
    assert (short.usage.completion_tokens, short.choices[0].logprobs) == (2, None)
    logprobs = complete(token_ids[0], logprobs=2).choices[0].logprobs
    assert logprobs.token_logprobs == [max(each.values()) for each in logprobs.top_logprobs]
    assert logprobs.text_offset[:2] == [0, len(logprobs.tokens[0])]


def test_tokenize_and_detokenize_have_vllms_shape(pods, tokenizer):
    body = pods.http.post("/tokenize", json={"prompt": "Hi 🦩", "return_token_strs": True}).json()
    expected = tokenizer("Hi 🦩").input_ids
    names = tokenizer.convert_ids_to_tokens(expected)
    assert body == {"count": len(expected), "max_model_len": 4096, "tokens": expected, "token_strs": names}
    assert pods.http.post("/detokenize", json={"tokens": expected}).json() == {"prompt": "Hi 🦩"}
    messages = [user(image_part(pictures.noise(9)), "Hello")]
    count = pods.http.post("/tokenize", json={"model": "model", "messages": messages}).json()["count"]
    assert count == chat(pods, messages=messages).usage.prompt_tokens


@pytest.mark.parametrize("seed", range(3))
def test_random_weights_are_held_to_each_form(pods, seed):
    def answer(**form):
        choice = chat(pods, temperature=1, seed=seed, max_tokens=100, **form).choices[0]
        assert choice.finish_reason == "stop"
        return choice.message.content

    named = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    jsonschema.validate(json.loads(answer(response_format=named)), CITY)
    jsonschema.validate(json.loads(answer(extra_body={"guided_json": CITY})), CITY)
    assert json.loads(answer(response_format={"type": "json_object"}, logit_bias={CLOSING_BRACE: 100})) == {}
    assert re.fullmatch(r"\d{3}-[a-c]{2}", answer(extra_body={"guided_regex": r"[0-9]{3}-[a-c]{2}"}))
    typed = "a<end_of_utterance><image>"
    assert answer(extra_body={"guided_choice": [typed]}) == typed
    assert answer(extra_body={"guided_choice": ["", "é"]}) in ("", "é")
    assert answer(extra_body={"structured_outputs": {"choice": ['say "yes"', "no\n"]}}) in (
        'say "yes"',
        "no\n",
    )


def test_the_clients_own_parser_gets_its_model(pods):
    class Verdict(pydantic.BaseModel):
        good: bool

    answer = pods.openai.chat.completions.parse(**HELLO | {"max_tokens": 40}, response_format=Verdict)
    assert isinstance(answer.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("form", "param"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": {"type": "nothing"}}, "guided_json"),
        ({"guided_json": {"type": "string", "minLength": 3, "maxLength": 2}}, "guided_json"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "a,b", "stop_token_ids": [28]}, "stop_token_ids"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_form_that_cannot_be_enforced_is_refused_by_name(pods, form, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(pods, stream=True, extra_body=form)
    assert refusal.value.param == param


def test_a_schema_that_would_crash_the_compiler_ends_only_its_request(pods):
    chain = {f"d{index}": {"allOf": [{"$ref": f"#/$defs/d{index + 1}"}]} for index in range(20_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d20000": {"type": "null"}}}
    with pytest.raises(openai.BadRequestError, match="guided_json: it cannot be enforced"):
        chat(pods, extra_body={"guided_json": json.dumps(schema, separators=(",", ":"))})
    assert text(pods)


def test_other_requests_are_answered_while_a_grammar_compiles(pods):
    decoder = pods.commands["decoder"].process
    words = [f"word{index}" for index in range(3000)]
    with ThreadPoolExecutor(1) as pool:
        choosing = pool.submit(text, pods, extra_body={"guided_choice": words})
        [compiler] = eventually(decoder.children)
        compiler.suspend()
        try:
            assert text(pods)
            assert compiler.status() == psutil.STATUS_STOPPED
        finally:
            compiler.resume()
    assert choosing.result() in words


def calls_of(answer):
    choice = answer.choices[0]
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def test_a_named_tool_is_called_once_and_its_result_goes_back(pods):
    options = {
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "describe"}},
        "max_tokens": 150,
    }
    answer = chat(pods, **options, stop=["\n", "size"])
    [(name, arguments)] = calls_of(answer)
    jsonschema.validate(arguments, CITY)
    assert [("describe", arguments)] == [(name, arguments)] == calls_of(streamed(pods, **options))

    said = answer.choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "It is sunny"}
    assert text(pods, messages=[user("Hello"), said, result], tools=TOOLS, tool_choice="none")
    history = {"messages": [user("Hello"), said.model_dump(), result], "tools": TOOLS}
    token_ids = pods.http.post("/tokenize", json=history).json()["tokens"]
    prompt = pods.http.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]
    assert all(part in prompt for part in ("Of a city", f'"size": "{arguments["size"]}"', "It is sunny"))


def test_a_required_call_is_to_one_of_the_tools(pods):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 150}
    calls = [calls_of(chat(pods, **options, temperature=50, seed=seed)) for seed in range(8)]
    assert {name for [(name, _)] in calls} == {"describe", "ring"}
    assert [("ring", {})] in calls


def test_a_request_keeps_its_id_or_is_given_one(pods):
    def ids(**headers):
        raw = pods.openai.chat.completions.with_raw_response.create(**HELLO, extra_headers=headers)
        return raw.headers["x-request-id"], raw.parse().id

    assert ids(**{"X-Request-Id": "order-17"}) == ("order-17", "chatcmpl-order-17")
    assert ids() != ids()
    assert pods.http.get("/nowhere").headers["x-request-id"]


def test_an_offer_of_http_2_is_passed_over(pods):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert pods.http.post("/tokenize", json={"prompt": "Hi"}, headers=offer).json()["count"] == 1


def test_there_are_docs_and_no_cors(pods):
    assert "/openapi.json" in pods.http.get("/docs").text
    headers = pods.http.get("/v1/models", headers={"Origin": "https://app.example"}).headers
    assert "access-control-allow-origin" not in headers


def test_grpcurl_has_the_same_features(pods):
    request = {
        "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
        "sampling": {"n": 2, "logprobs": 1, "max_tokens": 60},
        "chat": {"tools": [{"name": "ring"}], "tool_choice": "TOOL_CHOICE_REQUIRED", "tool_name": "ring"},
    }
    target = [pods.address, "triptych.v1.InferenceService/Generate"]
    command = [require_program("grpcurl"), "-plaintext", "-d", json.dumps(request), *target]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("FINISH_REASON_TOOL_CALLS") == output.count('"name": "ring"') == 2
    assert '"logprob"' in output
