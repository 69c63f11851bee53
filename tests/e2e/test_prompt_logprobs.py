"""The log-probabilities of a prompt, through `echo` and through `prompt_logprobs`."""

import pytest
import torch

from support import image_files
from support.chat_api import chat, image_part, user
from triptych.client import image, message

PROMPT = "Once upon a time, é世 lived by the sea. " * 6


def complete(pods, prompt=PROMPT, **options):
    return pods.openai.completions.create(model="model", prompt=prompt, temperature=0, **options)


@pytest.fixture(scope="module")
def expected(idefics3_oracle, idefics3_tokenizer):
    """The prompt's tokens, and transformers' log-probabilities at each but the first."""
    token_ids = idefics3_tokenizer(PROMPT).input_ids
    with torch.no_grad():
        return token_ids, idefics3_oracle.model(torch.tensor([token_ids])).logits[0, :-1].log_softmax(1)


def assert_matches(prompt_logprobs, token_ids, logprobs, num_top):
    assert prompt_logprobs[0] is None
    for entries, token_id, row in zip(prompt_logprobs[1:], token_ids[1:], logprobs, strict=True):
        assert set(map(int, entries)) == {token_id, *row.topk(num_top).indices.tolist()}
        for key, entry in entries.items():
            logprob = row[int(key)]
            assert entry["logprob"] == pytest.approx(logprob.item(), abs=1e-4)
            assert (row > logprob + 1e-4).sum() < entry["rank"] <= (row >= logprob - 1e-4).sum()


def test_they_equal_transformers_whether_or_not_the_prompt_is_cached(pods, expected):
    [cold] = complete(pods, max_tokens=2, extra_body={"prompt_logprobs": 20}).choices
    assert_matches(cold.prompt_logprobs, *expected, num_top=20)
    plain = complete(pods, max_tokens=2)
    assert plain.usage.prompt_tokens_details.cached_tokens > 0
    for warm in complete(pods, max_tokens=2, n=2, extra_body={"prompt_logprobs": 20}).choices:
        assert (warm.text, warm.prompt_logprobs) == (plain.choices[0].text, cold.prompt_logprobs)


def test_a_chat_prompt_with_a_picture_is_scored_as_transformers_scores_it(pods, idefics3_oracle):
    picture = image_files.noise(77)
    inputs = idefics3_oracle.inputs([message("user", image(picture, detail="low"), "What?")])
    with torch.no_grad():
        logprobs = idefics3_oracle.model(**inputs).logits[0, :-1].log_softmax(1)
    completion = chat(pods, messages=[user(image_part(picture), "What?")], extra_body={"prompt_logprobs": 1})
    assert_matches(completion.prompt_logprobs, inputs["input_ids"][0].tolist(), logprobs, num_top=1)


def test_echo_puts_the_prompts_before_the_answers_whole_and_streamed(pods, expected):
    token_ids, logprobs = expected
    options = {"echo": True, "logprobs": 2, "max_tokens": 3}
    [choice] = complete(pods, **options).choices
    [plain] = complete(pods, logprobs=2, max_tokens=3).choices
    assert choice.text == PROMPT + plain.text
    scores = logprobs[range(len(logprobs)), token_ids[1:]].tolist()
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(
        scores + plain.logprobs.token_logprobs, abs=1e-4
    )
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)

    deltas = [chunk.choices[0] for chunk in complete(pods, **options, stream=True)]
    assert "".join(delta.text for delta in deltas) == choice.text
    for name, whole in choice.logprobs:
        assert [each for delta in deltas if delta.logprobs for each in getattr(delta.logprobs, name)] == whole


@pytest.mark.parametrize("prompt", [[5], [5, 6, 7]])
def test_echo_may_generate_nothing(pods, prompt):
    completion = complete(pods, prompt, echo=True, logprobs=0, max_tokens=0)
    [choice] = completion.choices
    assert (len(choice.logprobs.tokens), completion.usage.completion_tokens) == (len(prompt), 0)
    assert complete(pods, prompt, echo=True, max_tokens=0).choices[0].text == choice.text


def test_an_echo_has_an_entry_for_a_token_that_ends_it_unseen(pods, idefics3_tokenizer):
    bias = {idefics3_tokenizer.eos_token_id: 100}
    [choice] = complete(pods, [500, 600], echo=True, logprobs=1, max_tokens=1, logit_bias=bias).choices
    assert (choice.finish_reason, len(choice.logprobs.token_logprobs)) == ("stop", 3)
