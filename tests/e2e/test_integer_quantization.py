"""`--quantization int8` and `int4` through a server, on real weights."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from support.chat_api import image_part, user
from support.models import SMOLVLM, WHISPER
from support.processes import Serve

pytestmark = pytest.mark.slow

GREEDY = {"max_tokens": 12, "temperature": 0, "logprobs": True}


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_pictures_are_seen_and_speech_is_heard_alone_and_together(method, spoken):
    picture = io.BytesIO()
    Image.new("RGB", (200, 200), "red").save(picture, "PNG")
    messages = [user(image_part(picture.getvalue()), "What color is this picture?")]
    with Serve(SMOLVLM, WHISPER, "--quantization", method) as server, ThreadPoolExecutor(3) as pool:

        def ask(salt):
            completion = server.openai.chat.completions.create(
                model=SMOLVLM, messages=messages, extra_body={"cache_salt": salt}, **GREEDY
            )
            return completion.choices[0]

        alone = ask("alone")
        together = pool.map(ask, "abc")
        transcript = server.openai.audio.transcriptions.create(model=WHISPER, file=spoken, language="en")
        assert list(together) == [alone] * 3
    assert "red" in alone.message.content.lower()
    # The exact model mishears the synthetic voice's first words too.
    assert transcript.text.endswith("today and we are going to the park.")
