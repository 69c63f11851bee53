"""The gRPC servers: health checks, reflection and message sizes."""

import json
import subprocess
import time

import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from support import image_files
from support.programs import require_program
from triptych.client import image


@pytest.mark.parametrize(
    ("stage", "service_name"),
    [
        ("tokenizer", "triptych.v1.InferenceService"),
        ("tokenizer", "triptych.v1.TokenizerService"),
        ("encoder", "triptych.internal.v1.EncoderService"),
        ("decoder", "triptych.internal.v1.DecoderService"),
    ],
)
def test_health_and_reflection(pods, stage, service_name):
    assert pods.grpc_health(stage) == "SERVING"
    with pods.channel(stage) as channel:
        assert service_name in ProtoReflectionDescriptorDatabase(channel).get_services()


def grpcurl_generate(pods, **fields):
    """Calls Generate with grpcurl, which knows the API only through reflection, and returns its output."""
    request = {"messages": [{"role": "user", "content": [{"text": "Hello"}]}]} | fields
    method = "triptych.v1.InferenceService/Generate"
    command = [require_program("grpcurl"), "-plaintext", "-d", json.dumps(request), pods.address, method]
    return subprocess.check_output(command, text=True)


def test_grpcurl_needs_only_reflection(pods):
    output = grpcurl_generate(pods, sampling={"max_tokens": 1})
    assert json.loads(output)["usage"]["completion_tokens"] == 1


def test_grpcurl_gets_choices_logprobs_and_tool_calls(pods):
    output = grpcurl_generate(
        pods,
        sampling={"n": 2, "logprobs": 1, "max_tokens": 60},
        chat={"tools": [{"name": "ring"}], "tool_choice": "TOOL_CHOICE_REQUIRED", "tool_name": "ring"},
    )
    assert output.count("FINISH_REASON_TOOL_CALLS") == 2
    assert output.count('"name": "ring"') == 2
    assert '"logprob"' in output


def test_tokens_within_the_stream_interval_share_a_message(pods):
    stream_interval_seconds = 0.05
    start = time.monotonic()
    with pods.client() as client:
        chunks = list(client.generate("Hello", max_tokens=500, ignore_eos=True))
    num_intervals = (time.monotonic() - start) / stream_interval_seconds
    assert sum(len(chunk.token_ids) for chunk in chunks) == 500
    # The first and the last token do not wait for an interval to end.
    assert len(chunks) <= num_intervals + 3


def test_image_larger_than_the_default_grpc_message_limit_is_encoded(pods):
    large = image(image_files.saved(image_files.noise_image(2, (1500, 1500)), "BMP"))
    with pods.client() as client:
        # Six by six crops and a thumbnail, of 36 tokens each.
        assert client.encode(large).shape == (37 * 36, 48)
        assert client.encode(large, mm_processor_kwargs='{"do_image_splitting": false}').shape == (36, 48)
