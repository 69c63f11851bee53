import pytest

from support.collector import EXPORT_PROMPTLY, TraceCollector
from support.processes import Serve, eventually


@pytest.fixture(scope="package")
def collector():
    with TraceCollector() as collector:
        yield collector


@pytest.fixture(scope="package")
def shared_server(tiny_idefics3, tiny_kv_cache_bytes, collector, tmp_path_factory):
    flags = f"""
        --served-model-name model --encoder-replicas 2 --decoder-replicas 2 --threads 1
        --encoder-cache-dir {tmp_path_factory.mktemp("embeddings")}
        --kv-cache-memory-bytes {tiny_kv_cache_bytes(3392)}
        --step-timeout 5 --peer-timeout 1
        --log-format json --otlp-traces-endpoint {collector.address}
    """
    with Serve(tiny_idefics3, *flags.split(), env=EXPORT_PROMPTLY) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The tiny Idefics3 with two replicas of each stage. All four must come back after every test."""
    yield shared_server
    eventually(lambda: shared_server.metric_total("triptych_usable_replicas") == 4, 120)
    assert "Traceback" not in shared_server.output
