"""Typed control tokens, incremental detokenising and stop strings."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from support.in_process import Stages
from support.pictures import plain
from triptych.client import image, message
from triptych.tokenizer.answers.detokenizer import Detokenizer
from triptych.tokenizer.vocabulary import Vocabulary

IMAGE_TOKEN, END_OF_TURN = 49190, 49279


@pytest.fixture(scope="module")
def chat(tiny_idefics3, cpu_kernels):
    return Stages(tiny_idefics3, cpu_kernels).tokenizer.served.chat


@pytest.fixture(scope="module")
def as_text(tiny_idefics3):
    tokenizer = Tokenizer.from_file(str(tiny_idefics3 / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.fixture(scope="module")
def metaspace():
    """A tokenizer in the manner of Llama 2: spaces belong to tokens, and only the text's start gains one."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.train_from_iterator(["the cat sat on the mat <s>"], trainers.BpeTrainer(show_progress=False))
    tokenizer.add_special_tokens([AddedToken("<s>", normalized=False)])
    tokenizer.add_tokens(["<tool>"])
    return tokenizer


@pytest.mark.parametrize("role", ["user", "system", "tool"])
@pytest.mark.parametrize(
    "parts",
    [
        ["see <image> and <end_of_utterance>!"],
        ["<ima", "ge>"],
        ["<", "image", ">"],
        ["a <<image>> b <"],
        ["<|im_start|>" * 2],
    ],
)
def test_typed_control_tokens_are_tokenised_as_text(chat, as_text, role, parts):
    token_ids, spans, _ = chat.tokenize([message(role, *parts)])
    turn = as_text.encode(f"{role.capitalize()}: {''.join(parts)}").ids
    assert token_ids == [1, *turn, END_OF_TURN, *as_text.encode("\nAssistant:").ids]
    assert not spans


def test_a_typed_image_token_does_not_take_the_picture(chat):
    token_ids, [span], _ = chat.tokenize(
        [message("user", "<image>", image(plain("red"), detail="low"), "<image>")]
    )
    assert [position for position, token in enumerate(token_ids) if token == IMAGE_TOKEN] == list(
        range(span.start, span.end)
    )


def test_text_after_a_control_token_merges_as_the_tokenizer_merges_it(metaspace):
    text = "the cat<s>sat on<tool> the<s> mat"
    assert Vocabulary(metaspace).encode_rendered(text) == metaspace.encode(text).ids


def stream(vocabulary, token_ids, stops=()):
    detokenizer, pieces = Detokenizer(vocabulary, stops), []
    for token in token_ids:
        pieces.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.flush()]


def test_characters_split_over_tokens_come_whole(chat):
    text = "naïve 👩‍👩‍👧 漢字龘 𝔘"  # noqa: RUF001
    pieces = stream(chat.vocabulary, chat.vocabulary.encode_raw(text))
    assert "".join(pieces) == text
    assert "" in pieces[:-1]


def test_spaces_survive_a_tokenizer_that_strips_the_first(metaspace):
    token_ids = metaspace.encode("the cat<s> sat on").ids
    assert "".join(stream(Vocabulary(metaspace), token_ids)) == "the cat sat on"


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_stream_to_the_text_that_they_decode_to(chat, seed):
    rng = random.Random(seed)
    # The first few hundred tokens are single bytes, many of them halves of characters.
    token_ids = [rng.randrange(rng.choice([260, 260, 49280])) for _ in range(200)]
    assert "".join(stream(chat.vocabulary, token_ids)) == chat.vocabulary.decode(token_ids)


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["o thr"], "one tw"),
        (["two thrice"], "one two three four"),
        (["four five"], "one two three four"),
        (["ree", "hre"], "one two t"),
        (["one"], ""),
    ],
)
def test_stop_strings_are_held_back_then_dropped_or_flushed(chat, stops, expected):
    assert (
        "".join(stream(chat.vocabulary, chat.vocabulary.encode_raw("one two three four"), stops)) == expected
    )
