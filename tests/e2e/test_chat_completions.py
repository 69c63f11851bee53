"""OpenAI's and vLLM's sampling and stopping parameters on /v1/chat/completions."""

import openai
import pytest
import torch

from support import image_files
from support.chat_api import chat, chat_streamed, chat_text, image_part, user
from triptych.client import image, message

EOS_TOKEN_ID = 49279


def generate_token_ids(pods, **overrides):
    """Answers the same greedy request as `chat`, but over gRPC, which also returns the token ids."""
    sampling = {"temperature": 0, "max_tokens": 12} | overrides
    with pods.client() as client:
        return [token_id for chunk in client.generate("Hello", **sampling) for token_id in chunk.token_ids]


def test_seeded_choices_are_independent_and_equal_when_streamed(pods):
    sampling = {"seed": 7, "temperature": 1}
    completion = chat(pods, n=3, **sampling)
    texts = [choice.message.content for choice in completion.choices]
    assert len(set(texts)) == 3
    assert [choice.finish_reason for choice in completion.choices] == ["length"] * 3
    assert completion.usage.completion_tokens == 36

    assert [choice.message.content for choice in chat_streamed(pods, n=3, **sampling).choices] == texts
    assert chat_text(pods, n=1, **sampling) == texts[0]


@pytest.mark.parametrize("send", [chat, chat_streamed])
def test_logprobs_match_transformers(pods, idefics3_oracle, idefics3_tokenizer, send):
    png = image_files.noise(7)
    inputs = idefics3_oracle.inputs([message("user", image(png, detail="low"), "Hello")])
    output = idefics3_oracle.model.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    expected = torch.cat(output.logits).log_softmax(1).topk(5)

    completion = send(pods, messages=[user(image_part(png), "Hello")], logprobs=True, top_logprobs=5)
    steps = completion.choices[0].logprobs.content
    top_logprobs = torch.tensor([[top.logprob for top in step.top_logprobs] for step in steps])
    torch.testing.assert_close(top_logprobs, expected.values, atol=1e-4, rtol=0)
    assert [step.logprob for step in steps] == [step.top_logprobs[0].logprob for step in steps]
    assert [step.token for step in steps] == idefics3_tokenizer.batch_decode(expected.indices[:, :1])


def test_character_split_over_tokens_is_whole_in_deltas_and_raw_in_logprobs(pods):
    text = "🦩龘"
    deltas = []
    token_bytes = []
    for chunk in chat(
        pods, logprobs=True, stream=True, extra_body={"structured_outputs": {"choice": [text]}}
    ):
        choice = chunk.choices[0]
        deltas.append(choice.delta.content or "")
        if choice.logprobs:
            token_bytes += [bytes(step.bytes) for step in choice.logprobs.content]
    assert "".join(deltas) == text
    assert b"".join(token_bytes).decode() == text
    assert len(token_bytes) > len(text)


def test_repetition_penalty_matches_transformers(pods, idefics3_oracle):
    inputs = idefics3_oracle.inputs([message("user", "Hello")])
    output = idefics3_oracle.model.generate(
        **inputs, max_new_tokens=12, do_sample=False, repetition_penalty=0.2
    )
    num_prompt_tokens = inputs["input_ids"].shape[1]
    expected = output[0, num_prompt_tokens:].tolist()
    assert generate_token_ids(pods, repetition_penalty=0.2) == expected
    assert generate_token_ids(pods) != expected


def test_frequency_penalty_overcomes_logit_bias(pods):
    [token_id] = generate_token_ids(pods, max_tokens=1)
    biased = {"logit_bias": {token_id: 12}, "max_tokens": 20}
    assert generate_token_ids(pods, **biased).count(token_id) == 20
    assert generate_token_ids(pods, **biased, frequency_penalty=2).count(token_id) < 20


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"min_p": 1}], ids=["top_k", "min_p"])
def test_top_k_and_min_p_reach_the_sampler(pods, narrowest):
    greedy = chat_text(pods)
    assert chat_text(pods, temperature=5, seed=1) != greedy
    assert chat_text(pods, temperature=5, seed=1, extra_body=narrowest) == greedy


def test_stop_token_ids_and_max_completion_tokens(pods, idefics3_tokenizer):
    token_ids = generate_token_ids(pods)
    stop = {"stop_token_ids": [token_ids[3]]}
    assert generate_token_ids(pods, **stop) == token_ids[:4]
    assert chat_text(pods, extra_body=stop) == idefics3_tokenizer.decode(token_ids[:3])
    assert chat_text(pods, max_completion_tokens=2) == idefics3_tokenizer.decode(token_ids[:2])


def test_eos_token_with_min_tokens_and_ignore_eos(pods, idefics3_tokenizer):
    def text_when_eos_is_likeliest(**extra_body):
        return chat_text(pods, logit_bias={EOS_TOKEN_ID: 100}, extra_body=extra_body)

    token_ids = generate_token_ids(pods)
    assert text_when_eos_is_likeliest() == ""
    assert text_when_eos_is_likeliest(min_tokens=5) == idefics3_tokenizer.decode(token_ids[:5])
    assert text_when_eos_is_likeliest(ignore_eos=True, skip_special_tokens=False) == "<end_of_utterance>" * 12


def test_stop_string_that_starts_and_ends_inside_tokens(pods, idefics3_tokenizer):
    stop = idefics3_tokenizer.decode(generate_token_ids(pods)[4:6])[1:-1]
    expected = chat_text(pods).partition(stop)[0]
    assert chat_text(pods, stop=stop) == expected
    assert chat_streamed(pods, stop=[stop]).choices[0].message.content == expected
    assert chat_text(pods, stop=stop, extra_body={"include_stop_str_in_output": True}) == expected + stop


def test_cached_tokens_are_reported_and_cache_salt_separates_prefixes(pods):
    def num_cached_tokens(salt):
        messages = [user(" salted" * 200)]
        completion = chat(pods, messages=messages, max_tokens=1, extra_body={"cache_salt": salt})
        return completion.usage.prompt_tokens_details.cached_tokens

    assert num_cached_tokens("a") == 0
    assert num_cached_tokens("a") > 0
    assert num_cached_tokens("b") == 0


def test_request_may_set_only_safe_mm_processor_kwargs(pods):
    def num_prompt_tokens(**kwargs):
        messages = [user(image_part(image_files.noise(8), "auto"))]
        return chat(pods, messages=messages, extra_body={"mm_processor_kwargs": kwargs}).usage.prompt_tokens

    unsplit = num_prompt_tokens(do_image_splitting=False)
    smaller = num_prompt_tokens(size={"longest_edge": 192})
    assert unsplit < smaller < num_prompt_tokens()
    with pytest.raises(openai.BadRequestError, match="mm_processor_kwargs: cannot use image_mean"):
        num_prompt_tokens(image_mean=[0, 0, 0])


def test_neutral_parameters_and_model_alias_change_nothing(pods):
    expected = chat(pods).choices
    assert (
        chat(pods, model="alias", n=1, presence_penalty=0.0, user="someone", tools=None).choices == expected
    )
    assert chat(pods, temperature=1e-30).choices == expected
