"""The timed words and phrases that make up a transcript."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from triptych.models.languages import LANGUAGES
from triptych.tokenizer.detokenizer import IncrementalDetokenizer
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.transcription_pb2 import Segment, Word

UNSPACED_SCRIPT = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
"""Matches the scripts that put no spaces between words: Thai to Burmese, Khmer, kana and Han."""
_SPACED_PUNCTUATION = ("!", "?", ":", ";", "»")
"""Marks that French writes after a space, and that still belong to the word before."""


@dataclass(eq=False)
class TimedText:
    """A word with its times in seconds, or a whole phrase if words are not timed. Compared by identity."""

    text: str
    token_ids: list[int]
    start: float = 0.0
    end: float = 0.0


@dataclass(frozen=True)
class DecodingStats:
    """Measures of the decoding that wrote a phrase. Each is the field of the same name in `Segment`."""

    window_start_seconds: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float = 0.0
    language: str = ""


@dataclass(frozen=True)
class Phrase:
    """A sentence or so of a transcript, which the public API calls a segment."""

    words: list[TimedText]
    stats: DecodingStats

    def to_proto(self, word_timestamps: bool) -> Segment:
        """Returns the phrase as the public message, with its times rounded to milliseconds."""
        segment = Segment(
            start_seconds=round(self.words[0].start, 3),
            end_seconds=round(self.words[-1].end, 3),
            text="".join(word.text for word in self.words),
            token_ids=[token_id for word in self.words for token_id in word.token_ids],
            language_name=LANGUAGES.get(self.stats.language, self.stats.language),
            **asdict(self.stats),
        )
        if word_timestamps:
            segment.words.extend(
                Word(text=word.text, start_seconds=round(word.start, 3), end_seconds=round(word.end, 3))
                for word in self.words
            )
        return segment


def all_words(phrases: Sequence[Phrase]) -> list[TimedText]:
    return [word for phrase in phrases for word in phrase.words]


def normalize(word: str) -> str:
    """Returns a word without its spaces, punctuation and case."""
    return re.sub(r"\W", "", word).casefold()


def compression_ratio(text: str) -> float:
    """Returns how many times smaller zlib makes a text. A high ratio means that the text repeats itself."""
    data = text.encode()
    return len(data) / len(zlib.compress(data))


def split_words(vocabulary: Vocabulary, token_ids: Sequence[int]) -> list[TimedText]:
    """Groups tokens into words, as yet without times."""
    return join_into_words(decode_pieces(vocabulary, token_ids))


def decode_pieces(vocabulary: Vocabulary, token_ids: Sequence[int]) -> list[TimedText]:
    """Groups tokens into the shortest runs whose text is whole characters."""
    detokenizer = IncrementalDetokenizer(vocabulary)
    pieces = []
    pending_token_ids = []
    for index, token_id in enumerate(token_ids):
        pending_token_ids.append(token_id)
        text = detokenizer.push(token_id)
        if index + 1 == len(token_ids):
            text += detokenizer.flush()
        elif not text:
            # The token is only part of a character.
            continue
        pieces.append(TimedText(text, pending_token_ids))
        pending_token_ids = []
    return pieces


def join_into_words(pieces: Sequence[TimedText]) -> list[TimedText]:
    """Joins the results of `decode_pieces` into words. Punctuation stays with a neighboring word."""
    words: list[TimedText] = []
    for piece in pieces:
        if not words or (_begins_word(piece.text) and re.search(r"\w", words[-1].text)):
            words.append(TimedText(text="", token_ids=[]))
        words[-1].text += piece.text
        words[-1].token_ids += piece.token_ids
    return words


def _begins_word(text: str) -> bool:
    if UNSPACED_SCRIPT.match(text):
        return True
    return text[:1].isspace() and text.strip() not in _SPACED_PUNCTUATION
