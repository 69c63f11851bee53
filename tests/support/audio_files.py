"""Generated test audio, as samples at 16 kHz or as the bytes of a file."""

import io
import subprocess

import av
import numpy as np
import soundfile
import soxr

from support.programs import require_program

RATE = 16_000
SENTENCE = "The weather is very nice today, and we are going to the park."

_FFMPEG_RATE = 48_000
_NOTE_SAMPLES = 960


def saved(samples, rate=RATE, format="WAV", **options):
    """Returns the bytes of a file that libsndfile writes."""
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format, **options)
    return file.getvalue()


def samples_of(data):
    """Returns a file's samples, at the file's own rate."""
    samples, _ = soundfile.read(io.BytesIO(data), dtype="float32")
    return samples


def tone(pitch, seconds=1.0, rate=RATE):
    """Returns the samples of a sine wave of `pitch` Hz."""
    return 0.3 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)


def warble(seed, seconds):
    """Returns samples with a new pitch and level every 60 ms, and no pause. They fit 16 bits exactly."""
    num_samples = round(seconds * RATE)
    pitches, levels = np.random.default_rng(seed).random((2, num_samples // _NOTE_SAMPLES + 1))
    pitch = np.repeat(pitches, _NOTE_SAMPLES)[:num_samples]
    level = np.repeat(levels, _NOTE_SAMPLES)[:num_samples]
    samples = (0.05 + 0.3 * level**2) * np.sin(np.cumsum(0.05 + 2 * pitch**2))
    # The level dips for 40 ms in every 200, as it does between syllables.
    samples[np.arange(num_samples) % 3200 < 640] /= 20
    return (np.round(samples * 32768) / 32768).astype(np.float32)


def tune(seconds, seed=0):
    """Returns the samples of random plucked notes of a major scale, 0.4 s each."""
    time = np.arange(int(0.4 * RATE)) / RATE
    envelope = 0.2 * np.exp(-3 * time) * np.minimum(100 * time, 1)
    semitones = np.random.default_rng(seed).choice([0, 2, 4, 5, 7, 9, 11, 12], round(seconds / 0.4))
    phases = 2 * np.pi * 262 * 2 ** (semitones[:, None] / 12) * time
    notes = sum(np.sin(harmonic * phases) / harmonic for harmonic in (1, 2, 3))
    return (notes * envelope).ravel().astype(np.float32)


def ringing(seconds):
    """Returns the samples of a telephone's ringing tone, which sounds for 2 s in every 6."""
    is_on = np.arange(int(seconds * RATE)) % (6 * RATE) < 2 * RATE
    return ((tone(440, seconds) + tone(480, seconds)) / 2 * is_on).astype(np.float32)


def joined(*parts):
    """Returns the samples of some parts in a row. A number is a pause of that many seconds."""
    arrays = [np.zeros(round(part * RATE)) if np.isscalar(part) else part for part in parts]
    return np.concatenate(arrays).astype(np.float32)


def pcm(samples, rate=RATE, subtype="PCM_16"):
    """Returns samples as raw bytes at `rate` Hz, as a live session takes them."""
    if rate != RATE:
        samples = soxr.resample(samples, RATE, rate)
    integers = (samples * 32768).clip(-32768, 32767).astype(np.int16)
    return saved(integers, rate, "RAW", subtype=subtype)


def encoded(samples, container, codec, layout="mono"):
    """Returns the bytes of a 48 kHz file that FFmpeg writes, with the same samples in every channel."""
    resampled = soxr.resample(samples, RATE, _FFMPEG_RATE)
    channels = np.stack([resampled] * av.AudioLayout(layout).nb_channels, axis=1)
    frame = av.AudioFrame.from_ndarray(channels.astype(np.float32).reshape(1, -1), "flt", layout)
    frame.rate = _FFMPEG_RATE
    frame.pts = 0
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, _FFMPEG_RATE, layout=layout, bit_rate=128_000)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def speak(text, voice="en-us"):
    """Returns a WAV file of espeak-ng saying `text`."""
    command = [require_program("espeak-ng"), "-v", voice, "-s", "140", "--stdout", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wav))
    return saved(soxr.resample(samples, rate, RATE))
