"""Spoken sentences whose words' times are known, from the events of espeak-ng's library."""

import ctypes
import ctypes.util
import functools
import itertools
import random
import re
from dataclasses import dataclass

import numpy as np
import soxr

from support.programs import require_program
from support.recordings import RATE

_WHO = "My brother,The teacher,Our neighbour,The doctor,Her father,The manager,A little girl,The nurse"
_WHAT = (
    "opened the kitchen window,found a yellow umbrella,answered every question,bought a new computer,"
    "visited the old museum,wrote an important letter,finished the difficult project,lost the family album,"
    "painted a beautiful picture,remembered the telephone number,carried the heavy suitcase,cleaned the car"
)
_WHEN = (
    "early in the morning,before the meeting started,during the summer holiday,after a very long journey,"
    "while everybody was sleeping,because it was raining outside,on Saturday afternoon,without any problem"
)
_SYNCHRONOUS, _WORD_EVENT, _SPEED = 2, 1, 1


class _Event(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int) for name in ("type", "id", "character", "length", "milliseconds", "sample")),
        *((name, ctypes.c_void_p) for name in ("user_data", "name")),
    ]


_Callback = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.POINTER(_Event)
)


@dataclass
class Speech:
    samples: np.ndarray
    text: str
    words: list
    """(word, start, end). A time is None where espeak-ng runs two words together."""


def sentences(count, seed=0):
    parts = itertools.product(*(each.split(",") for each in (_WHO, _WHAT, _WHEN)))
    return [" ".join(each) + "." for each in random.Random(seed).sample(list(parts), count)]


@functools.cache
def _library():
    require_program("espeak-ng")
    library = ctypes.CDLL(ctypes.util.find_library("espeak-ng"))
    rate = library.espeak_Initialize(_SYNCHRONOUS, 0, None, 0)
    library.espeak_SetVoiceByName(b"en-us")
    library.espeak_SetParameter(_SPEED, 150, 0)
    return library, rate


@functools.cache
def say(text):
    (library, rate), pieces, starts = _library(), [], {}

    @_Callback
    def receive(samples, count, events):
        if count:
            pieces.append(np.ctypeslib.as_array(samples, [count]) / 32768)
        for event in itertools.takewhile(lambda each: each.type, map(events.__getitem__, itertools.count())):
            if event.type == _WORD_EVENT:
                starts.setdefault(event.character - 1, event.milliseconds / 1000)
        return 0

    library.espeak_SetSynthCallback(receive)
    library.espeak_Synth(text.encode(), ctypes.c_size_t(len(text) + 1), 0, 1, 0, 0, None, None)
    samples = soxr.resample(np.trim_zeros(np.concatenate(pieces), "b"), rate, RATE).astype(np.float32)
    found = list(re.finditer(r"\w+", text))
    times = [*(starts.get(word.start()) for word in found), len(samples) / RATE]
    return Speech(samples, text, [(word[0], *times[index : index + 2]) for index, word in enumerate(found)])


def talk(texts, pauses):
    """Each text after its pause, in seconds."""
    pieces, words = [], []
    for speech, pause in zip(map(say, texts), pauses, strict=True):
        pieces.append(np.zeros(round(pause * RATE), np.float32))
        offset = sum(map(len, pieces)) / RATE
        words += [
            (word, *(None if time is None else offset + time for time in times))
            for word, *times in speech.words
        ]
        pieces.append(speech.samples)
    return Speech(np.concatenate(pieces), " ".join(texts), words)
