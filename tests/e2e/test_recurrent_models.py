"""Qwen3.5's prefix cache and failover, through a server whose decoder has two ranks."""

import pytest

from support import image_files
from support.chat_api import chat, image_part, join_deltas_by_choice, user
from support.processes import Serve

pytestmark = pytest.mark.slow

# Like Qwen's, this opens the answer with a reasoning block that earlier turns lack.
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }} {% for part in turn.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant <think></think>"
)
QUESTION = "What is in this picture, and what is the thing next to it? Take your time, and be thorough."


@pytest.fixture(scope="module")
def server(folders):
    flags = ["--served-model-name", "model", "--chat-template", TEMPLATE, "-tp", "2", "--threads", "2"]
    flags += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
    with Serve(folders["qwen3_5"], *flags) as server:
        yield server


def picture(seed):
    """An image of 144 tokens."""
    return image_part(image_files.noise(seed, (384, 384)), detail="high")


def ask(server, messages, **options):
    """Returns the number of cached tokens, and the log-probabilities of the answer."""
    completion = chat(server, messages=messages, logprobs=True, max_tokens=6, extra_body=options)
    logprobs = [token.logprob for token in completion.choices[0].logprobs.content]
    return completion.usage.prompt_tokens_details.cached_tokens, logprobs


def test_speculation_is_ignored_with_a_note(server):
    assert server.output.count("--speculative-config is ignored: this model's recurrent state") == 1
    assert not server.metric_values("vllm:spec_decode_num_drafts_total")


def test_a_second_turn_and_another_question_reuse_the_picture(server):
    first_turn = user(picture(1), QUESTION)
    assert ask(server, [first_turn])[0] == 0
    second_turn = [first_turn, {"role": "assistant", "content": "A cat."}, user("Why?")]
    for messages, min_cached_tokens in ((second_turn, 192), ([user(picture(1), "Is it a cat?")], 128)):
        cached_tokens, logprobs = ask(server, messages)
        assert cached_tokens >= min_cached_tokens
        assert ask(server, messages, cache_salt=str(min_cached_tokens)) == (0, logprobs)
    assert server.metric_total("vllm:kv_cache_usage_perc") == 0


def test_choices_resume_with_the_same_text_when_the_decoder_dies(server):
    def kill_decoder():
        for decoder in server.service_processes("decoder"):
            decoder.kill()

    request = {"messages": [user(picture(2), QUESTION)], "stream": True, "temperature": 1, "seed": 1, "n": 2}
    request |= {"max_tokens": 200, "extra_body": {"ignore_eos": True}}
    expected = join_deltas_by_choice(chat(server, **request))
    assert join_deltas_by_choice(chat(server, **request), interrupt=kill_decoder) == expected
    assert "resuming" in server.output
