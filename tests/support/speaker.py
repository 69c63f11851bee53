"""Synthetic speech with known word timestamps, from the events of espeak-ng's library."""

import ctypes
import ctypes.util
import functools
import itertools
import random
import re
from dataclasses import dataclass

import numpy as np
import soxr

from support.audio_files import RATE
from support.programs import require_program

_SUBJECTS = "My brother,The teacher,Our neighbour,The doctor,Her father,The manager,A little girl,The nurse"
_ACTIONS = (
    "opened the kitchen window,found a yellow umbrella,answered every question,bought a new computer,"
    "visited the old museum,wrote an important letter,finished the difficult project,lost the family album,"
    "painted a beautiful picture,remembered the telephone number,carried the heavy suitcase,cleaned the car"
)
_ADVERBIALS = (
    "early in the morning,before the meeting started,during the summer holiday,after a very long journey,"
    "while everybody was sleeping,because it was raining outside,on Saturday afternoon,without any problem"
)

# Constants of espeak-ng's speak_lib.h.
_AUDIO_OUTPUT_SYNCHRONOUS = 2
_EVENT_LIST_TERMINATED = 0
_EVENT_WORD = 1
_PARAMETER_RATE = 1


class _Event(ctypes.Structure):
    """The layout of espeak_EVENT."""

    _fields_ = [
        ("type", ctypes.c_int),
        ("id", ctypes.c_int),
        ("text_position", ctypes.c_int),
        ("length", ctypes.c_int),
        ("milliseconds", ctypes.c_int),
        ("sample", ctypes.c_int),
        ("user_data", ctypes.c_void_p),
        ("name", ctypes.c_void_p),
    ]


_SynthCallback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(_Event)
)


@dataclass
class Speech:
    samples: np.ndarray
    text: str
    words: list
    """(word, start, end), in seconds. A time is None where espeak-ng runs two words together."""


def sentences(count, seed=0):
    """Returns `count` different English sentences."""
    combinations = itertools.product(_SUBJECTS.split(","), _ACTIONS.split(","), _ADVERBIALS.split(","))
    chosen = random.Random(seed).sample(list(combinations), count)
    return [" ".join(phrases) + "." for phrases in chosen]


@functools.cache
def _load_library():
    """Returns espeak-ng's library and its sample rate."""
    require_program("espeak-ng")
    library = ctypes.CDLL(ctypes.util.find_library("espeak-ng"))
    rate = library.espeak_Initialize(_AUDIO_OUTPUT_SYNCHRONOUS, 0, None, 0)
    library.espeak_SetVoiceByName(b"en-us")
    library.espeak_SetParameter(_PARAMETER_RATE, 150, 0)
    return library, rate


@functools.cache
def say(text):
    """Returns the Speech of one text, without the silence at its end."""
    library, rate = _load_library()
    chunks = []
    start_by_offset = {}

    @_SynthCallback
    def receive(samples, num_samples, events):
        if num_samples:
            chunks.append(np.ctypeslib.as_array(samples, [num_samples]) / 32768)
        for index in itertools.count():
            event = events[index]
            if event.type == _EVENT_LIST_TERMINATED:
                break
            if event.type == _EVENT_WORD:
                start_by_offset.setdefault(event.text_position - 1, event.milliseconds / 1000)
        return 0

    library.espeak_SetSynthCallback(receive)
    library.espeak_Synth(text.encode(), ctypes.c_size_t(len(text) + 1), 0, 1, 0, 0, None, None)
    samples = np.trim_zeros(np.concatenate(chunks), "b")
    samples = soxr.resample(samples, rate, RATE).astype(np.float32)

    matches = list(re.finditer(r"\w+", text))
    starts = [start_by_offset.get(match.start()) for match in matches]
    ends = [*starts[1:], len(samples) / RATE]
    words = [(match[0], start, end) for match, start, end in zip(matches, starts, ends, strict=True)]
    return Speech(samples, text, words)


def say_with_pauses(texts, pauses):
    """Returns the Speech of several texts, each after its pause in seconds."""
    chunks = []
    words = []
    for text, pause in zip(texts, pauses, strict=True):
        speech = say(text)
        chunks.append(np.zeros(round(pause * RATE), np.float32))
        offset = sum(map(len, chunks)) / RATE
        for word, start, end in speech.words:
            words.append((word, _shift(start, offset), _shift(end, offset)))
        chunks.append(speech.samples)
    return Speech(np.concatenate(chunks), " ".join(texts), words)


def _shift(time, offset):
    return None if time is None else offset + time
