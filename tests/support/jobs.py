"""Jobs for a media subprocess that go wrong."""

import os
import signal
import time


def crash():
    yield "started"
    os.kill(os.getpid(), signal.SIGSEGV)


def spin():
    yield "started"
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        pass


def sleep():
    yield "started"
    time.sleep(30)


def allocate():
    yield "started"
    yield len(bytearray(2**30))
