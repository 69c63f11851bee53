"""The first release's client, as the archive beside this file has it, works with this server."""

import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import audio_files, image_files
from support.processes import Serve
from triptych.core.errors import Unavailable
from triptych.gateway.generation import Generation
from triptych.v1.inference_pb2 import GenerateRequest, GetModelResponse

# From `git archive --format=zip 256977c:protos triptych/client triptych/v1`.
OLD_CLIENT = Path(__file__).with_name("client-256977c.zip")
SCRIPT = """
import sys

sys.path += sys.argv[5:]
import triptych.client
from triptych.client import Client, image, message

print(".zip" in triptych.client.__file__)
vision, speech = Client(sys.argv[1]), Client(sys.argv[2])
question = [message("user", image(sys.argv[3]), "Hi")]
deltas = vision.generate(question, max_tokens=5, temperature=0)
print([token for delta in deltas for token in delta.token_ids])
print(vision.get_model().name, vision.encode(image(sys.argv[3])).key)
print(vision.detokenize(vision.tokenize("Hi")))
print(ascii("".join(delta.text for delta in speech.transcribe(sys.argv[4], language="en"))))
"""


@pytest.mark.slow
def test_the_old_client_gets_the_same_answers_as_the_new_one(tiny_idefics3, tiny_whisper, tmp_path):
    (tmp_path / "a.png").write_bytes(image_files.noise(1))
    (tmp_path / "a.wav").write_bytes(audio_files.saved(audio_files.warble(1, 2)))
    with Serve(tiny_idefics3, tiny_whisper) as server:
        arguments = ["-c", SCRIPT, server.grpc_address(0), server.grpc_address(1), "a.png", "a.wav"]
        new = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
        # -S leaves out the .pth file through which the checkout is installed.
        command = [sys.executable, "-I", "-S", *arguments, OLD_CLIENT, sysconfig.get_path("purelib")]
        old = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert old.split("\n", 1) == ["True", new.removeprefix("False\n")]


def test_a_parameter_that_an_old_tokenizer_would_ignore_is_refused():
    model = SimpleNamespace(info=GetModelResponse(name="model"))
    with pytest.raises(Unavailable, match="too old for bad_words"):
        Generation(model, [GenerateRequest(sampling={"seed": 1, "bad_words": ["a"]})], {})
