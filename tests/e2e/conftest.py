import pytest
import torch
import transformers

from support.oracle import ChatOracle
from support.processes import Pods
from triptych.core.kv_cache_spec import KVCacheSpec


@pytest.fixture(scope="package", autouse=True)
def single_threaded_oracles():
    """Gives torch one thread. With two, each waits for the other whenever a server takes one of the cores."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(num_threads)


@pytest.fixture(scope="session")
def tiny_kv_cache_bytes(cpu_kernels):
    """A function that gives the size of a KV cache in which a tiny model can hold `num_tokens`."""
    # The block size depends on the width of the processor's vectors.
    block_bytes = cpu_kernels.block_bytes(KVCacheSpec(num_layers=2, num_kv_heads=2, head_size=12))
    return lambda num_tokens: num_tokens // cpu_kernels.block_size * block_bytes


@pytest.fixture(scope="package")
def shared_pods(tiny_idefics3, tiny_kv_cache_bytes):
    encoder_flags = ["--encoder-cache-bytes=200000", "--max-num-encoder-tokens=1"]
    decoder_flags = [
        # The KV cache is smaller than the context of 4,096 tokens.
        f"--kv-cache-memory-bytes={tiny_kv_cache_bytes(3072)}",
        "--max-num-batched-tokens=4",
        "--max-num-seqs=2",
    ]
    tokenizer_flags = [
        "--max-concurrent-requests=24",
        # No request that schemathesis generates may reach past loopback.
        "--allowed-media-domains=127.0.0.1",
        '--mm-processor-kwargs={"size": {"longest_edge": 576}}',
    ]
    with Pods(tiny_idefics3, encoder=encoder_flags, decoder=decoder_flags, tokenizer=tokenizer_flags) as pods:
        yield pods.start_all()


@pytest.fixture
def pods(shared_pods):
    """The tiny Idefics3, with a process for each service. Every test must leave them idle and healthy."""
    yield shared_pods
    shared_pods.assert_left_clean()


@pytest.fixture(scope="package")
def idefics3_oracle(tiny_idefics3):
    return ChatOracle(tiny_idefics3)


@pytest.fixture(scope="package")
def idefics3_tokenizer(tiny_idefics3):
    return transformers.AutoTokenizer.from_pretrained(tiny_idefics3)
