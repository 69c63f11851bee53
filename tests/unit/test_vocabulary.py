"""Special tokens that a user types stay text, and tokens decode incrementally to the right text."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from support.image_files import plain
from support.tokenizing import InProcessTokenizer
from triptych.client import image, message
from triptych.core.settings import Settings
from triptych.models.registry import open_family
from triptych.tokenizer.detokenizer import IncrementalDetokenizer
from triptych.tokenizer.vocabulary import Vocabulary

BOS_TOKEN_ID = 1
IMAGE_TOKEN_ID = 49190
END_OF_UTTERANCE_ID = 49279


@pytest.fixture(scope="module")
def tokenizer(tiny_idefics3):
    settings = Settings(str(tiny_idefics3))
    return InProcessTokenizer(open_family(settings), settings)


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return tokenizer.vocabulary


@pytest.fixture(scope="module")
def plain_text_tokenizer(tiny_idefics3):
    """The same model's tokenizer, set to encode special tokens as ordinary text."""
    tokenizer = Tokenizer.from_file(str(tiny_idefics3 / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.fixture(scope="module")
def metaspace_tokenizer():
    """A tokenizer in the manner of Llama 2: spaces belong to tokens, and only the text's start gains one."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.train_from_iterator(["the cat sat on the mat <s>"], trainers.BpeTrainer(show_progress=False))
    tokenizer.add_special_tokens([AddedToken("<s>", normalized=False)])
    tokenizer.add_tokens(["<tool>"])
    return tokenizer


def detokenize(vocabulary, token_ids, stop_strings=()):
    """Returns the text that each token gives, and then the flushed rest."""
    detokenizer = IncrementalDetokenizer(vocabulary, stop_strings=stop_strings)
    deltas = []
    for token_id in token_ids:
        deltas.append(detokenizer.push(token_id))
        if detokenizer.has_stopped:
            break
    return [*deltas, detokenizer.flush()]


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
def test_typed_special_tokens_are_tokenized_as_text(tokenizer, plain_text_tokenizer, role, parts):
    prompt = tokenizer.chat([message(role, *parts)], max_tokens=1).prompt
    message_ids = plain_text_tokenizer.encode(f"{role.capitalize()}: {''.join(parts)}").ids
    generation_prompt_ids = plain_text_tokenizer.encode("\nAssistant:").ids
    assert prompt.token_ids == (BOS_TOKEN_ID, *message_ids, END_OF_UTTERANCE_ID, *generation_prompt_ids)
    assert not prompt.spans


def test_a_typed_image_token_does_not_take_the_image(tokenizer):
    messages = [message("user", "<image>", image(plain("red"), detail="low"), "<image>")]
    prompt = tokenizer.chat(messages, max_tokens=1).prompt
    [span] = prompt.spans
    positions = [index for index, token_id in enumerate(prompt.token_ids) if token_id == IMAGE_TOKEN_ID]
    assert positions == list(range(span.start, span.end))


def test_text_after_a_special_token_merges_as_the_tokenizer_merges_it(metaspace_tokenizer):
    text = "the cat<s>sat on<tool> the<s> mat"
    assert Vocabulary(metaspace_tokenizer).encode_rendered(text) == metaspace_tokenizer.encode(text).ids


def test_characters_split_over_tokens_come_whole(vocabulary):
    text = "naïve 👩‍👩‍👧 漢字龘 𝔘"  # noqa: RUF001
    deltas = detokenize(vocabulary, vocabulary.encode_raw(text))
    assert "".join(deltas) == text
    assert "" in deltas[:-1]


def test_spaces_survive_a_tokenizer_that_strips_the_first(metaspace_tokenizer):
    token_ids = metaspace_tokenizer.encode("the cat<s> sat on").ids
    assert "".join(detokenize(Vocabulary(metaspace_tokenizer), token_ids)) == "the cat sat on"


@pytest.mark.parametrize("seed", range(20))
def test_any_tokens_stream_to_the_text_that_they_decode_to(vocabulary, seed):
    rng = random.Random(seed)
    # The first few hundred tokens are single bytes, many of them parts of characters.
    token_ids = [rng.randrange(rng.choice([260, 260, 49280])) for _ in range(200)]
    assert "".join(detokenize(vocabulary, token_ids)) == vocabulary.decode(token_ids)


@pytest.mark.parametrize(
    ("stop_strings", "expected"),
    [
        (["o thr"], "one tw"),
        (["two thrice"], "one two three four"),
        (["four five"], "one two three four"),
        (["ree", "hre"], "one two t"),
        (["one"], ""),
    ],
)
def test_stop_strings_are_held_back_then_dropped_or_flushed(vocabulary, stop_strings, expected):
    token_ids = vocabulary.encode_raw("one two three four")
    assert "".join(detokenize(vocabulary, token_ids, stop_strings)) == expected


@pytest.mark.parametrize("unit", ["word ", "🦩", "<image>", " "])
def test_token_count_of_a_long_text_is_never_overstated(vocabulary, plain_text_tokenizer, unit):
    text = unit * (70_000 // len(unit))
    num_tokens = len(plain_text_tokenizer.encode(text).ids)
    assert not vocabulary.has_more_tokens(text, num_tokens)
    assert vocabulary.has_more_tokens(text, num_tokens - 500)
