import pytest

from support.processes import Pods, eventually
from triptych.core.kv_cache_spec import KVCacheSpec


@pytest.fixture(scope="session")
def running_pods(tiny_idefics3, kv_bytes):
    flags = {
        "encoder": ["--encoder-cache-bytes", 200_000, "--max-num-encoder-tokens", 1],
        # The pool is smaller than the context of 4,096 tokens.
        "decoder": [
            "--kv-cache-memory-bytes",
            kv_bytes(3072),
            "--max-num-batched-tokens",
            4,
            "--max-num-seqs",
            2,
        ],
        "tokenizer": [
            "--max-concurrent-requests",
            24,
            # No generated request may reach past loopback.
            "--allowed-media-domains",
            "127.0.0.1",
            "--mm-processor-kwargs",
            '{"size": {"longest_edge": 576}}',
        ],
    }
    with Pods(tiny_idefics3, **flags) as pods:
        yield pods.start_all()


@pytest.fixture(scope="session")
def kv_bytes(cpu_kernels):
    """The tiny models' pool for so many tokens, whose size depends on the processor's vectors."""
    block_bytes = cpu_kernels.block_bytes(KVCacheSpec(num_layers=2, num_kv_heads=2, head_size=12))
    return lambda tokens: tokens // cpu_kernels.block_size * block_bytes


@pytest.fixture
def pods(running_pods):
    """The tiny Idefics3, a process for each service. Every test must leave them idle and well."""
    yield running_pods
    eventually(running_pods.is_idle)
    eventually(running_pods.is_healthy)
    for command in running_pods.commands.values():
        assert "Traceback" not in command.output
