"""Reading recordings."""

import numpy as np
import pytest

from support import recordings
from support.recordings import RATE, tone
from triptych.core.errors import InvalidRequest
from triptych.tokenizer.media.audio import read_audio, split_at_pauses


@pytest.mark.parametrize(
    ("rate", "channels", "format"),
    [(16_000, 2, "WAV"), (8_000, 1, "WAV"), (22_050, 1, "FLAC"), (44_100, 2, "MP3"), (48_000, 6, "OGG")],
)
def test_a_tone_keeps_its_pitch_and_length(rate, channels, format):
    data = recordings.saved(np.stack([tone(440, 2, rate)] * channels, axis=1), rate, format)
    samples = read_audio(data, RATE, "audio")
    assert (samples.dtype, samples.shape) == (np.float32, (2 * RATE,))
    assert np.abs(np.fft.rfft(samples)).argmax() == 880


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"not audio", "cannot read"),
        (recordings.saved(np.zeros(0)), "no samples"),
        (recordings.saved(np.full(9, np.nan), subtype="FLOAT"), "not finite"),
        (recordings.saved(np.zeros(601_000), 1000, "FLAC"), "longer than"),
    ],
    ids=["text", "empty", "nan", "long"],
)
def test_a_bad_recording_is_refused(data, problem):
    with pytest.raises(InvalidRequest, match=problem):
        read_audio(data, RATE, "audio")


def test_a_long_recording_is_cut_at_its_pauses_and_loses_nothing():
    samples = tone(440, 70)
    for second in (23, 50):
        samples[second * RATE : (second + 1) * RATE] = 0
    windows = list(split_at_pauses(samples, 30 * RATE))
    assert [end // RATE for end in np.cumsum([len(window) for window in windows])] == [23, 50, 70]
    assert np.array_equal(np.concatenate(windows), samples)
