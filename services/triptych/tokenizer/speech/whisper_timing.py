"""Compares Whisper's times with the audio, to find speech that it skipped and to correct words' times."""

import itertools

from triptych.tokenizer.speech.sections import Section
from triptych.tokenizer.speech.transcript import TimedText
from triptych.tokenizer.speech.voice_activity import TimeRange, VoiceActivity

SEEK_MARGIN_SECONDS = 0.2
"""The silence that is kept before the sound at which decoding starts."""
MIN_MISSED_SECONDS = 1.0
"""If this much sound follows the last timestamp, the rest of the window is decoded again."""
_MAX_WORD_EXTENSION_SECONDS = 0.6
_SHORT_WORD_SECONDS = 0.25


def time_of_token(texts: list[TimedText], index: int | None) -> float | None:
    """Estimates when the token with an index in some consecutive texts is spoken. None gives None."""
    if index is None:
        return None
    for text in texts:
        if index < len(text.token_ids):
            return text.start + (text.end - text.start) * (index + 0.5) / len(text.token_ids)
        index -= len(text.token_ids)
    return None


def next_seek(seek: float, decoded_until: float, activity: VoiceActivity) -> float | None:
    """Returns where to decode again if the model stopped before the speech did, or None if it is done."""
    onset = activity.end_of_nearest_pause(decoded_until, max_distance=MIN_MISSED_SECONDS)
    candidate = decoded_until if onset is None else onset - SEEK_MARGIN_SECONDS
    if candidate < seek + MIN_MISSED_SECONDS:
        return None
    if activity.loud_seconds(max(candidate, decoded_until), activity.end) < MIN_MISSED_SECONDS:
        return None
    return candidate


def find_missed_speech(section: Section, covered: list[TimeRange]) -> list[TimeRange]:
    """Returns the stretches of detected speech, with margins, that lie outside the phrases' timestamps."""

    def is_missed(run: TimeRange) -> bool:
        seconds = run.end - run.start
        overlaps = [min(run.end, other.end) - max(run.start, other.start) for other in covered]
        if seconds < MIN_MISSED_SECONDS:
            # Timestamps are rough, so a short run must be well away from them.
            return all(overlap < -MIN_MISSED_SECONDS for overlap in overlaps)
        return sum(max(overlap, 0) for overlap in overlaps) < seconds / 4

    missed = []
    for is_group_missed, group in itertools.groupby(section.speech_runs, is_missed):
        runs = list(group)
        if is_group_missed:
            start = max(runs[0].start - SEEK_MARGIN_SECONDS, 0)
            missed.append(TimeRange(start, min(runs[-1].end + SEEK_MARGIN_SECONDS, section.seconds)))
    return missed


def adjust_word_times(words: list[TimedText], activity: VoiceActivity) -> None:
    """Corrects the words' times around pauses, where cross-attention says least."""
    for word in words:
        word.start, word.end = activity.trim(word.start, word.end, is_word=True)

    for previous, word, following in zip(words, words[1:], words[2:], strict=False):
        begins_sentence = not previous.text[-1:].isalnum() and word.text[-1:].isalnum()
        duration = word.end - word.start
        if begins_sentence and duration < _SHORT_WORD_SECONDS < following.start - word.end:
            # The word has been aligned before the pause that it follows, so it moves to after the pause.
            duration = min(duration, (following.end - following.start) / 2)
            word.start = following.start
            word.end = word.start + duration
            following.start = word.end

    next_starts = [word.start for word in words[1:]] + [activity.end]
    for word, next_start in zip(words, next_starts, strict=True):
        # Attention moves on before a word's sound has ended.
        pause_start = activity.start_of_next_pause(word.end)
        word.end = max(word.end, min(pause_start, next_start, word.end + _MAX_WORD_EXTENSION_SECONDS))
