import os

import pytest
import torch

from support import models, recordings, voxtral
from triptych.kernels.cpu.backend import CpuKernels

_skipped = []


def pytest_runtest_logreport(report):
    if report.skipped and "gpu" not in report.keywords:
        _skipped.append(report.nodeid)


def pytest_collectreport(report):
    if report.skipped:
        _skipped.append(report.nodeid)


def pytest_terminal_summary(terminalreporter):
    if _skipped and os.environ.get("CI"):
        terminalreporter.write_line(
            f"CI may skip only tests that need a GPU, but skipped: {_skipped}", red=True
        )


def pytest_sessionfinish(session):
    if _skipped and os.environ.get("CI"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def cpu_kernels():
    return CpuKernels(threads=2)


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
def spoken_samples(spoken):
    return recordings.samples_of(spoken)


@pytest.fixture(scope="session")
def spoken():
    """A WAV file of `recordings.SENTENCE`."""
    return recordings.speak(recordings.SENTENCE)
