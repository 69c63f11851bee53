"""The output of one of Whisper's decodings, and the tests of whether it is speech."""

from dataclasses import dataclass
from statistics import fmean

from triptych.tokenizer.speech.transcript import DecodingStats

# The thresholds of Whisper's authors.
_COMPRESSION_RATIO_THRESHOLD = 2.4
_LOGPROB_THRESHOLD = -1.0
NO_SPEECH_THRESHOLD = 0.6
_SHORT_TEXT_TOKENS = 8
SHORT_TEXT_LOGPROB_THRESHOLD = -0.7
_FLUENT_LOGPROB_THRESHOLD = -0.7
"""A run of `_SHORT_TEXT_TOKENS` tokens with a lower mean may be in the wrong language."""


@dataclass(frozen=True)
class DecodingResult:
    """The output of decoding an item at one temperature."""

    token_ids: list[int]
    """The text and timestamp tokens, without the special tokens."""
    text_logprobs: list[float]
    """The log-probability of each text token."""
    stats: DecodingStats

    def find_unlikely_run(self) -> int | None:
        """Returns the middle index of the least likely run of text tokens, or None if all are likely."""
        logprobs = self.text_logprobs
        starts = range(max(len(logprobs) - _SHORT_TEXT_TOKENS, 0) + 1)
        total, start = min((sum(logprobs[start : start + _SHORT_TEXT_TOKENS]), start) for start in starts)
        if total / _SHORT_TEXT_TOKENS > _FLUENT_LOGPROB_THRESHOLD:
            return None
        return start + min(_SHORT_TEXT_TOKENS, len(logprobs)) // 2

    @property
    def is_convincing(self) -> bool:
        """Whether the model's own evidence is enough to take the text for speech."""
        if not self.text_logprobs or self.is_repetitive or self.stats.no_speech_prob > NO_SPEECH_THRESHOLD:
            return False
        is_short = len(self.text_logprobs) < _SHORT_TEXT_TOKENS
        return fmean(self.text_logprobs) > (SHORT_TEXT_LOGPROB_THRESHOLD if is_short else _LOGPROB_THRESHOLD)

    @property
    def is_repetitive(self) -> bool:
        return self.stats.compression_ratio > _COMPRESSION_RATIO_THRESHOLD

    @property
    def is_unlikely(self) -> bool:
        return self.stats.avg_logprob < _LOGPROB_THRESHOLD

    @property
    def is_silence(self) -> bool:
        return self.is_unlikely and self.stats.no_speech_prob > NO_SPEECH_THRESHOLD
