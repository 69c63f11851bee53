import pytest

from support.collector import EXPORT_PROMPTLY, TraceCollector
from support.models import CROSS_ENCODER, MINILM
from support.processes import Serve, eventually


@pytest.fixture(scope="package")
def collector():
    with TraceCollector() as collector:
        yield collector


@pytest.fixture(scope="package")
def shared_server(collector):
    with Serve(
        MINILM, CROSS_ENCODER, "--otlp-traces-endpoint", collector.address, env=EXPORT_PROMPTLY
    ) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A server of MiniLM (model 0) and the cross-encoder (model 1). Every test must leave it idle."""
    yield shared_server
    eventually(lambda: not shared_server.counters("encoder")["texts_in_flight"])
    assert "Traceback" not in shared_server.output
