"""Speech is told from other sound at any loudness, and a language is followed only on good evidence."""

import numpy as np
import pytest
import torch

from support.audio_files import RATE, joined, ringing, tune
from triptych.tokenizer.speech.language import LanguageGuess, LanguageTracker
from triptych.tokenizer.speech.sections import find_sections
from triptych.tokenizer.speech.speech_detector import SpeechDetector, split_into_steps


@pytest.fixture(scope="module")
def detector():
    return SpeechDetector()


@pytest.fixture
def speech(spoken_samples):
    """The sentence without the silence around it."""
    loud = np.flatnonzero(np.abs(spoken_samples) > 0.01)
    return spoken_samples[loud[0] : loud[-1]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_detector_matches_its_makers_model(detector, speech):
    num_threads = torch.get_num_threads()
    # Importing the package changes torch's thread count.
    import silero_vad

    torch.set_num_threads(num_threads)
    samples = joined(tune(1), speech, 0.5)
    [expected] = silero_vad.load_silero_vad().audio_forward(torch.from_numpy(samples)[None], RATE)
    assert expected.min() < 0.1 < 0.9 < expected.max()
    torch.testing.assert_close(detector.forward(split_into_steps(samples)), expected, atol=1e-4, rtol=0)


def test_speech_is_detected_when_quiet_noisy_or_over_music(detector, speech):
    hiss = np.random.default_rng(0).normal(0, speech.std(), len(speech))
    music = tune(9)[: len(speech)]
    for samples in (speech, speech / 300, speech + hiss, speech + music):
        [section] = find_sections(joined(samples), RATE, detector)
        assert section.seconds == len(speech) / RATE
        assert section.activity.speech_seconds(0, section.seconds) > 0.6 * section.seconds


def test_music_is_a_section_of_its_own_and_no_audio_is_lost(detector, speech):
    samples = joined(tune(8), speech, tune(12, seed=2))
    before, middle, after = sections = find_sections(samples, RATE, detector)
    assert not before.speech_runs
    assert not after.speech_runs
    assert 7.5 < middle.start < 8
    assert sum(section.seconds for section in sections) == pytest.approx(len(samples) / RATE, abs=0.02)


def test_a_ringing_tone_before_speech_is_left_out(detector, speech):
    [section] = find_sections(joined(ringing(12), speech), RATE, detector)
    assert section.start + section.activity.start == pytest.approx(12, abs=0.1)


@pytest.mark.parametrize("pause", [0, 1])
def test_only_much_quieter_speech_is_amplified(detector, speech, pause):
    for level, expected_level in [(1 / 20, 1), (1 / 3, 1 / 3)]:
        samples = joined(speech, pause, level * speech)
        [section] = find_sections(samples, RATE, detector)
        leveled = section.leveled_samples(0, section.seconds)
        assert np.array_equal(leveled[: len(speech)], speech)
        assert leveled[-len(speech) :].std() == pytest.approx(expected_level * speech.std(), rel=0.15)
        assert section.is_continuous == (level == expected_level)


@pytest.mark.parametrize(
    ("known", "probabilities", "seconds", "expected"),
    [
        ([], {"cy": 0.3, "en": 0.2}, 0.5, "cy"),
        (["en"], {"es": 0.9, "en": 0.03}, 5, "es"),
        (["en"], {"es": 0.95, "en": 0.01}, 1, "es"),
        (["en"], {"es": 0.8, "en": 0.01}, 1, "en"),
        (["en"], {"cy": 0.7, "en": 0.2}, 20, "en"),
        (["en"], {"km": 0.35, "ja": 0.2}, 20, "en"),
        (["es", "en"], {"it": 0.4, "es": 0.3, "en": 0.1}, 1, "es"),
        (["es", "en"], {"it": 0.4}, 1, "en"),
    ],
)
def test_language_changes_only_on_clear_evidence(known, probabilities, seconds, expected):
    tracker = LanguageTracker()
    for language in known:
        tracker.add(language)
    assert tracker.choose(LanguageGuess(probabilities, seconds)) == expected
