"""Timed text: splitting tokens into words, and joining two windows that overlap."""

import itertools
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from triptych.tokenizer.answers.detokenizer import Detokenizer
from triptych.tokenizer.speech.loudness import Activity
from triptych.tokenizer.vocabulary import Vocabulary
from triptych.v1.transcription_pb2 import Segment, Word

_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
"""Scripts that put no spaces between words: Thai to Burmese, Khmer, kana and Han."""
_SAME_WORD_SECONDS, _LONGEST_TAIL_SECONDS, _SHORT_WORD_SECONDS = 0.5, 0.6, 0.25


@dataclass(eq=False)
class Stretch:
    """A word, or all of a phrase whose words are not timed."""

    text: str
    token_ids: list[int]
    start: float = 0.0
    end: float = 0.0


@dataclass(frozen=True)
class Figures:
    window_start_seconds: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float = 0.0


@dataclass(frozen=True)
class Phrase:
    stretches: list[Stretch]
    figures: Figures

    def to_segment(self, with_words: bool) -> Segment:
        parts = self.stretches
        words = (
            Word(text=each.text, start_seconds=round(each.start, 3), end_seconds=round(each.end, 3))
            for each in parts
        )
        return Segment(
            start_seconds=round(parts[0].start, 3),
            end_seconds=round(parts[-1].end, 3),
            text="".join(each.text for each in parts),
            token_ids=[token for each in parts for token in each.token_ids],
            words=words if with_words else None,
            **vars(self.figures),
        )


def compression_ratio(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))


def split_words(vocabulary: Vocabulary, token_ids: Sequence[int]) -> list[Stretch]:
    detokenizer, words, held = Detokenizer(vocabulary), list[Stretch](), []
    for index, token in enumerate(token_ids):
        held.append(token)
        is_last = index + 1 == len(token_ids)
        if (text := detokenizer.push(token) + (detokenizer.flush() if is_last else "")) or is_last:
            begins = _UNSPACED.match(text) or (text[:1].isspace() and text.strip() not in tuple("!?:;»"))
            if not words or (begins and re.search(r"\w", words[-1].text)):
                words.append(Stretch("", []))
            words[-1].text += text
            words[-1].token_ids += held
            held = []
    return words


def fit_words(words: list[Stretch], activity: Activity) -> None:
    """Mends the times around pauses, where attention says least."""
    for word in words:
        word.start, word.end = activity.narrow(word.start, word.end, is_word=True)
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        opens_sentence = not before.text[-1:].isalnum() and word.text[-1:].isalnum()
        if opens_sentence and word.end - word.start < _SHORT_WORD_SECONDS < after.start - word.end:
            # It has been put before the pause that it follows.
            length = min(word.end - word.start, (after.end - after.start) / 2)
            word.start, word.end, after.start = after.start, after.start + length, after.start + length
    for word, next_start in zip(words, [*(each.start for each in words[1:]), activity.end], strict=True):
        # Attention moves on before the sound has ended.
        word.end = max(
            word.end, min(activity.next_pause(word.end), next_start, word.end + _LONGEST_TAIL_SECONDS)
        )


def join(
    earlier: list[Phrase], later: list[Phrase], start: float, end: float
) -> tuple[list[Phrase], list[Phrase]]:
    """Both heard the time from `start` to `end`. They part at a word on which they agree, near its middle."""
    before, after = ([word for phrase in each for word in phrase.stretches] for each in (earlier, later))
    middle = (start + end) / 2
    shared = itertools.product(
        [each for each in enumerate(before) if each[1].end > start],
        [each for each in enumerate(after) if each[1].start < end],
    )
    matches = [
        (abs(one.end - middle) + 4 * apart, index, other_index)
        for (index, one), (other_index, other) in shared
        if _bare(one.text) == _bare(other.text) and (apart := abs(one.end - other.end)) < _SAME_WORD_SECONDS
    ]
    if matches:
        _, index, other_index = min(matches)
        kept = {*before[: index + 1], *after[other_index + 1 :]}
    else:
        kept = {word for word in before if word.start + word.end < 2 * middle}
        kept |= {word for word in after if word.start + word.end >= 2 * middle}
    return _only(earlier, kept), _only(later, kept)


def _only(phrases: list[Phrase], kept: set[Stretch]) -> list[Phrase]:
    trimmed = (replace(each, stretches=[word for word in each.stretches if word in kept]) for each in phrases)
    return [phrase for phrase in trimmed if phrase.stretches]


def _bare(word: str) -> str:
    return re.sub(r"\W", "", word).casefold()
