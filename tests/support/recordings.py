"""Recordings made on the spot, as file bytes."""

import io
import subprocess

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


def speak(text, voice="en-us"):
    command = [require_program("espeak-ng"), "-v", voice, "-s", "140", "--stdout", text]
    samples, rate = soundfile.read(
        io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)
    )
    return saved(soxr.resample(samples, rate, RATE))
