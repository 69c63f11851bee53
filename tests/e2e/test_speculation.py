"""A server with `--speculative-config` answers as one without does. Both decoders have two ranks."""

import pytest

from support import image_files
from support.chat_api import chat, image_part, join_deltas_by_choice, user
from support.processes import Serve

pytestmark = pytest.mark.slow

# With this bias the random model keeps to three tokens, one of them rare, so that many guesses are right.
REPETITIVE = {"logit_bias": {"300": 40, "301": 36, "302": 35}, "max_tokens": 100, "seed": 1}
SCHEMA = {
    "type": "object",
    "properties": {"sizes": {"type": "array", "items": {"const": "large"}, "minItems": 20, "maxItems": 20}},
    "required": ["sizes"],
    "additionalProperties": False,
}
REQUESTS = {
    "greedy": REPETITIVE,
    "choices": REPETITIVE | {"n": 3, "temperature": 1, "frequency_penalty": 0.02},
    "picture": REPETITIVE | {"messages": [user("Why?", image_part(image_files.noise(0)))]},
    "grammar": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "sizes", "schema": SCHEMA}},
        "max_tokens": 300,
    },
    "tool": {
        "tools": [{"type": "function", "function": {"name": "order", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "order"}},
        "max_tokens": 300,
    },
}


@pytest.fixture(scope="module")
def servers(tiny_idefics3):
    flags = [tiny_idefics3, "--served-model-name=model", "-tp", 2, "--threads", 2]
    ngram = """--speculative-config.method ngram --speculative-config.num_speculative_tokens 4
        --speculative-config.prompt_lookup_min 1 --speculative-config.prompt_lookup_max 3"""
    # Both start at once, before either is waited for.
    speculating = Serve(*flags, *ngram.split())
    try:
        with Serve(*flags) as plain:
            yield plain, speculating.wait_for("Ready:")
        speculating.assert_left_clean()
    finally:
        speculating.stop()


def answer(server, **request):
    """Returns all of a completion that is not an id or a time."""
    completion = chat(server, logprobs=True, top_logprobs=2, **request)
    choices = [
        (
            choice.message.content,
            [call.function for call in choice.message.tool_calls or ()],
            choice.logprobs,
            choice.finish_reason,
        )
        for choice in completion.choices
    ]
    return choices, completion.usage.completion_tokens


def num_accepted_tokens(server):
    return server.metric_total("vllm:spec_decode_num_accepted_tokens_total")


@pytest.mark.parametrize("name", REQUESTS)
def test_answers_are_the_same(servers, name):
    plain, speculating = servers
    num_accepted_before = num_accepted_tokens(speculating)
    assert answer(speculating, **REQUESTS[name]) == answer(plain, **REQUESTS[name])
    assert num_accepted_tokens(speculating) > num_accepted_before


def test_a_stop_string_cuts_an_accepted_run_at_any_token(servers):
    plain, speculating = servers
    request = {"logit_bias": {"300": 100}, "max_tokens": 40}
    token = chat(plain, **request | {"max_tokens": 1}).choices[0].message.content
    for count in range(20, 25):
        request |= {"stop": token * count, "extra_body": {"include_stop_str_in_output": True}}
        choices, num_tokens = answer(speculating, **request)
        assert (choices, num_tokens) == answer(plain, **request)
        assert num_tokens == count


def test_metrics_have_vllms_names(servers):
    plain, speculating = servers
    chat(speculating, **REPETITIVE)
    by_position = speculating.metric_values("vllm:spec_decode_num_accepted_tokens_per_pos_total")
    assert len(by_position) == 4
    assert 0 < by_position[0] <= speculating.metric_total("vllm:spec_decode_num_drafts_total")
    num_draft_tokens = speculating.metric_total("vllm:spec_decode_num_draft_tokens_total")
    assert sum(by_position) == num_accepted_tokens(speculating) <= num_draft_tokens
    assert not plain.metric_values("vllm:spec_decode_num_drafts_total")


def test_a_stream_resumes_with_the_same_text_when_its_decoder_dies(servers):
    plain, speculating = servers
    request = REPETITIVE | {"stream": True, "temperature": 1, "max_tokens": 700}
    [decoder] = speculating.service_processes("decoder")
    texts = join_deltas_by_choice(chat(speculating, **request), interrupt=decoder.kill)
    assert speculating.metric_total("triptych_failovers_total")
    assert texts == join_deltas_by_choice(chat(plain, **request))
