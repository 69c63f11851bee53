"""Fixtures that all test folders share, and the rule that CI may skip only tests that need a GPU."""

import os
from pathlib import Path

import pytest
import soundfile
import torch

from support import audio_files, cases, models, voxtral
from triptych.kernels.cpu.backend import CpuKernels

_IN_CI = bool(os.environ.get("CI"))
_forbidden_skips = []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if _IN_CI and report.skipped and not item.get_closest_marker("gpu"):
        _forbidden_skips.append(report.nodeid)
    return report


def pytest_collectreport(report):
    if _IN_CI and report.skipped:
        _forbidden_skips.append(report.nodeid)


def pytest_terminal_summary(terminalreporter):
    if _forbidden_skips:
        message = f"CI may skip only tests that need a GPU, but skipped: {_forbidden_skips}"
        terminalreporter.write_line(message, red=True)


def pytest_sessionfinish(session):
    if _forbidden_skips:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def cpu_kernels():
    return CpuKernels(threads=2)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return cases.Folders(tmp_path_factory.mktemp)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return models.save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_idefics3(tmp_path_factory):
    return models.save_tiny_idefics3(tmp_path_factory.mktemp("tiny-idefics3"))


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    return models.save_tiny_whisper(tmp_path_factory.mktemp("tiny-whisper"))


@pytest.fixture(scope="session")
def tiny_voxtral(tmp_path_factory):
    return voxtral.save_tiny(tmp_path_factory.mktemp("tiny-voxtral"))


@pytest.fixture(scope="session")
def spoken():
    """The bytes of a WAV file in which `audio_files.SENTENCE` is spoken.

    The samples are those of `audio_files.speak`. They are stored so that real speech weights are tested on
    machines without espeak-ng too.
    """
    samples, _ = soundfile.read(Path(__file__).with_name("data") / "sentence.flac", dtype="int16")
    return audio_files.saved(samples)


@pytest.fixture(scope="session")
def spoken_samples(spoken):
    return audio_files.samples_of(spoken)
