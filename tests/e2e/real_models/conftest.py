import pytest
import yaml

from support import image_files
from support.audio_api import AudioApi
from support.collector import EXPORT_PROMPTLY, TraceCollector
from support.models import SMOLVLM, WHISPER, folder_of
from support.oracle import ChatOracle, SpeechOracle
from support.processes import Serve
from triptych.client import image, message
from triptych.core.kv_cache_spec import KVCacheSpec, cdiv


def small_whisper_kv_cache_bytes(kernels):
    """Returns a size in which two requests fit at first, but not once both have grown."""
    cross_attention_blocks = cdiv(1500, kernels.block_size)
    self_attention_blocks = cdiv(64, kernels.block_size)
    num_blocks = 2 * (cross_attention_blocks + self_attention_blocks) + 1
    return num_blocks * kernels.block_bytes(KVCacheSpec(num_layers=6, num_kv_heads=8, head_size=64))


@pytest.fixture(scope="package")
def collector():
    with TraceCollector() as collector:
        yield collector


@pytest.fixture(scope="package")
def shared_server(collector, cpu_kernels, tmp_path_factory):
    config = {
        "otlp-traces-endpoint": f"grpc://{collector.address}",
        "max-audio-bytes": "8MiB",
        "models": [
            {"model": SMOLVLM, "kv-cache-memory-bytes": "256MiB"},
            {
                "model": WHISPER,
                "kv-cache-memory-bytes": small_whisper_kv_cache_bytes(cpu_kernels),
                "encoder-cache-bytes": "32MiB",
            },
        ],
    }
    config_path = tmp_path_factory.mktemp("real-models") / "config.yaml"
    config_path.write_text(yaml.safe_dump(config))
    with Serve("--config", config_path, env=EXPORT_PROMPTLY) as server:
        server.startup_output = server.output
        yield server


@pytest.fixture
def server(shared_server):
    """A server of SmolVLM (model 0) and Whisper (model 1). Every test must leave it idle and healthy."""
    yield shared_server
    shared_server.assert_left_clean()


@pytest.fixture
def whisper(server):
    return AudioApi(server, WHISPER, model_index=1)


@pytest.fixture(scope="package")
def smolvlm_oracle():
    return ChatOracle(folder_of(SMOLVLM))


@pytest.fixture(scope="package")
def whisper_oracle():
    return SpeechOracle(folder_of(WHISPER))


class ImageQuestion:
    """A question about a red circle, and the greedy answer that transformers gives with SmolVLM."""

    png = image_files.circle("red")
    prompt = "Describe this image in detail."
    max_tokens = 20

    def __init__(self, oracle):
        self.messages = [message("user", image(self.png, detail="low"), self.prompt)]
        """The question in the form that the gRPC client takes."""
        self.answer = oracle.text(self.messages, self.max_tokens)
        assert "red" in self.answer


@pytest.fixture(scope="package")
def question(smolvlm_oracle):
    return ImageQuestion(smolvlm_oracle)


@pytest.fixture(scope="package")
def transcript(whisper_oracle, spoken):
    """The text that transformers gives for the `spoken` fixture."""
    text = whisper_oracle.text(spoken, "en")
    assert "park" in text
    return text
