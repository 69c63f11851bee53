"""Recordings made on the spot, as file bytes."""

import io
import subprocess

import av
import numpy as np
import soundfile
import soxr

from support.programs import require_program

RATE = 16_000
SENTENCE = "The weather is very nice today, and we are going to the park."


def saved(samples, rate=RATE, format="WAV", **options):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format, **options)
    return file.getvalue()


def samples_of(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def tone(pitch, seconds=1.0, rate=RATE):
    return 0.3 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)


def warble(seed, seconds):
    """A new pitch and level every 60 ms, without a pause. The samples fit 16 bits exactly."""
    rng, count = np.random.default_rng(seed), round(seconds * RATE)
    pitch, level = (np.repeat(each, 960)[:count] for each in rng.random((2, count // 960 + 1)))
    samples = (0.05 + 0.3 * level**2) * np.sin(np.cumsum(0.05 + 2 * pitch**2))
    samples[np.arange(count) % 3200 < 640] /= 20
    return (np.round(samples * 32768) / 32768).astype(np.float32)


def pcm(samples, rate=RATE, subtype="PCM_16"):
    samples = soxr.resample(samples, RATE, rate) if rate != RATE else samples
    return saved((samples * 32768).clip(-32768, 32767).astype(np.int16), rate, "RAW", subtype=subtype)


def encoded(samples, container, codec, layout="mono"):
    """Through FFmpeg, at 48 kHz."""
    planes = np.stack([soxr.resample(samples, RATE, 48_000)] * av.AudioLayout(layout).nb_channels, axis=1)
    frame = av.AudioFrame.from_ndarray(planes.astype(np.float32).reshape(1, -1), "flt", layout)
    frame.rate, frame.pts = 48_000, 0
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, 48_000, layout=layout, bit_rate=128_000)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def speak(text, voice="en-us"):
    command = [require_program("espeak-ng"), "-v", voice, "-s", "140", "--stdout", text]
    samples, rate = soundfile.read(
        io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)
    )
    return saved(soxr.resample(samples, rate, RATE))
