"""Transcribes one window with Whisper: each of its sections, and each language within a section."""

import itertools

from triptych.tokenizer.speech.cutting import Window
from triptych.tokenizer.speech.language import LanguageGuess, LanguageTracker
from triptych.tokenizer.speech.sections import find_sections
from triptych.tokenizer.speech.speech_detector import SpeechDetector
from triptych.tokenizer.speech.voice_activity import TimeRange
from triptych.tokenizer.speech.whisper_section import SectionTranscription, WindowContext
from triptych.tokenizer.thread_pools import run_in_media_pool


async def transcribe_window(
    context: WindowContext, window: Window, detector: SpeechDetector
) -> list[SectionTranscription]:
    """Returns the window's sections, each transcribed in the given language or else in its likeliest."""
    sample_rate = context.model.processor.sample_rate
    sections = await run_in_media_pool(
        find_sections, window.samples, sample_rate, detector, span_name="listen"
    )
    is_whole_audio = window.is_whole_audio and len(sections) == 1
    transcriptions = []
    for section in sections:
        transcription = SectionTranscription(context, section, is_whole_audio=is_whole_audio)
        if context.request.language:
            await transcription.run(context.request.language)
            transcriptions.append(transcription)
        else:
            transcriptions += await _transcribe_each_language(context, transcription)
    return transcriptions


async def _transcribe_each_language(
    context: WindowContext, whole: SectionTranscription
) -> list[SectionTranscription]:
    """Transcribes a section, divided at any pauses where its language changes.

    Each part's language costs a pass of the encoder, so they are found only on a sign of a second language.
    """
    section = whole.section
    guess = await whole.guess_language()
    ranges = section.split_at_pauses()

    async def guess_part(part: TimeRange) -> LanguageGuess:
        return await SectionTranscription(context, section.part(*part)).guess_language()

    def is_other_language(part_guess: LanguageGuess) -> bool:
        return part_guess.is_reliable and part_guess.best != guess.best

    if len(ranges) == 1 or not guess.is_mixed:
        await whole.run(guess.best)
        time = whole.uncertain_time
        if len(ranges) == 1 or time is None:
            return [whole]
        if not is_other_language(await guess_part(max(part for part in ranges if part.start <= time))):
            return [whole]

    guesses = [await guess_part(part) for part in ranges]
    if not any(map(is_other_language, guesses)):
        await whole.run(guess.best)
        return [whole]
    tracker = LanguageTracker()
    if guess.is_reliable:
        tracker.add(guess.best)
    for part_guess in sorted(guesses, key=lambda each: each.strength, reverse=True):
        tracker.add(tracker.choose(part_guess))
    languages = [tracker.choose(part_guess) for part_guess in guesses]

    transcriptions = []
    for language, group in itertools.groupby(range(len(ranges)), languages.__getitem__):
        indices = list(group)
        transcription = whole
        if len(indices) < len(ranges):
            part = section.part(ranges[indices[0]].start, ranges[indices[-1]].end)
            transcription = SectionTranscription(context, part)
        transcription.guess = max((guesses[index] for index in indices), key=lambda each: each.strength)
        if transcription.language != language:
            await transcription.run(language)
        transcriptions.append(transcription)
    return transcriptions
