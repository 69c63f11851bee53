"""Truncation keeps a prompt's end, and never a part of an attachment."""

import pytest

from triptych.core.errors import InvalidRequest
from triptych.core.prompt import MediaSpan, Prompt
from triptych.tokenizer.truncation import truncate

SPANS = (MediaSpan("frame", 2, 3), MediaSpan("later frame", 5, 3, grid_time=1), MediaSpan("image", 10, 4))


@pytest.mark.parametrize(
    ("max_tokens", "first_token", "num_spans"),
    [(99, 0, 3), (14, 2, 3), (13, 8, 1), (11, 8, 1), (6, 10, 1), (5, 14, 0), (1, 15, 0)],
)
def test_spans_stay_on_their_tokens_or_go_whole(max_tokens, first_token, num_spans):
    prompt, media = truncate(Prompt(tuple(range(16)), SPANS), SPANS, max_tokens)
    assert prompt.token_ids == tuple(range(first_token, 16))
    assert media == SPANS[3 - num_spans :]
    assert [prompt.token_ids[span.start] for span in prompt.spans] == [span.start for span in media]


def test_a_prompt_of_which_nothing_would_be_left_is_refused():
    with pytest.raises(InvalidRequest, match="only a part"):
        truncate(Prompt(tuple(range(14)), SPANS), SPANS, 2)
