import contextlib

import pytest

from support.processes import Serve, suspended

MAX_QUEUE_SECONDS = 3


@pytest.fixture(scope="package")
def shared_server(tiny_idefics3, tiny_whisper, tmp_path_factory):
    config_path = tmp_path_factory.mktemp("observability") / "config.yaml"
    config_path.write_text(f"""
        max-queue-time: {MAX_QUEUE_SECONDS}
        stream-keepalive-seconds: 1
        peer-timeout: 60
        log-format: json
        models:
          - {{model: {tiny_idefics3}, served-model-name: model, max-num-seqs: 1}}
          - {{model: {tiny_whisper}, served-model-name: speech, max-model-len: 20}}
    """)
    with Serve("--config", config_path) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The tiny Idefics3, which runs one request at a time, and the tiny Whisper."""
    yield shared_server
    shared_server.assert_left_clean()


@pytest.fixture
def stalled(server):
    """A context manager within which the named service of both models does nothing."""

    @contextlib.contextmanager
    def stall(service):
        with contextlib.ExitStack() as stack:
            for process in server.service_processes(service):
                stack.enter_context(suspended(process))
            yield

    return stall
