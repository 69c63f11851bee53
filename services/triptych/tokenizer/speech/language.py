"""Chooses the language of each part of a recording from the model's guesses, without following weak ones."""

from collections.abc import Mapping
from dataclasses import dataclass

_MIN_PROBABILITY = 0.6
_MIN_SECONDS = 1.5
_MIN_PROBABILITY_WHEN_SHORT = 0.9
_MIN_RATIO_TO_KNOWN = 10
"""A new language must be this many times as likely as any that has been spoken so far."""
_MIN_SECOND_LANGUAGE_PROBABILITY = 0.05
"""Whisper gives a second language at least this much if it fills a fair part of the audio."""


@dataclass(frozen=True)
class LanguageGuess:
    """The model's probabilities for the likeliest language codes, from `speech_seconds` of speech."""

    probabilities: Mapping[str, float]
    speech_seconds: float

    @property
    def best(self) -> str:
        return max(self.probabilities, key=self.probability)

    @property
    def is_reliable(self) -> bool:
        is_short = self.speech_seconds < _MIN_SECONDS
        return self.probability(self.best) >= (_MIN_PROBABILITY_WHEN_SHORT if is_short else _MIN_PROBABILITY)

    @property
    def is_mixed(self) -> bool:
        """Whether the audio may hold two languages."""
        return sum(value >= _MIN_SECOND_LANGUAGE_PROBABILITY for value in self.probabilities.values()) > 1

    @property
    def strength(self) -> tuple[bool, float]:
        """A key by which the guess that most deserves trust sorts last."""
        return self.is_reliable, self.probability(self.best) * self.speech_seconds

    def probability(self, language: str) -> float:
        return self.probabilities.get(language, 0.0)


class LanguageTracker:
    """The languages that have been spoken so far in a recording or a live session."""

    def __init__(self) -> None:
        self.known: list[str] = []
        """Language codes, the most recently spoken first."""

    def choose(self, guess: LanguageGuess) -> str:
        """Returns the likeliest known language, unless the guess clearly shows a new one."""
        if not self.known:
            return guess.best
        likeliest = max(self.known, key=guess.probability)
        is_clear = guess.probability(guess.best) >= _MIN_RATIO_TO_KNOWN * guess.probability(likeliest)
        return guess.best if is_clear and guess.is_reliable else likeliest

    def add(self, language: str) -> None:
        """Records that a language has just been spoken."""
        self.known = [language, *(other for other in self.known if other != language)]
