"""/v1/completions, which continues a raw prompt."""

import pytest
import torch

PROMPTS = ["Once upon", "The end"]


@pytest.fixture(scope="module")
def prompt_token_ids(idefics3_tokenizer):
    return idefics3_tokenizer(PROMPTS).input_ids


@pytest.fixture(scope="module")
def expected_texts(idefics3_oracle, idefics3_tokenizer, prompt_token_ids):
    texts = []
    for token_ids in prompt_token_ids:
        [output] = idefics3_oracle.model.generate(torch.tensor([token_ids]), max_new_tokens=16)
        texts.append(idefics3_tokenizer.decode(output[len(token_ids) :]))
    return texts


def complete(pods, prompt, **options):
    return pods.openai.completions.create(model="model", prompt=prompt, temperature=0, **options)


def test_text_prompts_match_transformers_with_choices_grouped_by_prompt(pods, expected_texts):
    first, second = expected_texts
    assert [choice.text for choice in complete(pods, PROMPTS, n=2).choices] == [first, first, second, second]


def test_token_prompts_match_transformers(pods, prompt_token_ids, expected_texts):
    assert [choice.text for choice in complete(pods, prompt_token_ids).choices] == expected_texts


def test_echo_streams_the_prompt_first(pods, expected_texts):
    chunks = complete(pods, PROMPTS[0], stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == PROMPTS[0] + expected_texts[0]


def test_chat_style_max_completion_tokens_and_logprobs_are_accepted(pods):
    completion = complete(pods, PROMPTS[0], extra_body={"max_completion_tokens": 2, "logprobs": False})
    assert completion.usage.completion_tokens == 2
    assert completion.choices[0].logprobs is None


def test_logprobs(pods, prompt_token_ids):
    logprobs = complete(pods, prompt_token_ids[0], logprobs=2).choices[0].logprobs
    assert logprobs.token_logprobs == [max(top.values()) for top in logprobs.top_logprobs]
    assert logprobs.text_offset[:2] == [0, len(logprobs.tokens[0])]
