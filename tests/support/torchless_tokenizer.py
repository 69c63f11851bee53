"""Prints a digest of what the tokenizer makes of an image, with torch hidden as in the service.

python -m support.torchless_tokenizer FOLDER...
"""

import hashlib
import io
import sys

import PIL.Image

from triptych.client import image, message
from triptych.core.settings import Settings
from triptych.models.registry import open_family
from triptych.tokenizer.main import import_transformers, set_up_torch
from triptych.v1.inference_pb2 import GenerateRequest


def digest(folder):
    """Hashes the token ids, spans and tower inputs of a conversation with an image."""
    settings = Settings(str(folder))
    family = open_family(settings)
    if __name__ == "__main__":
        set_up_torch(family)
        import_transformers()
    from triptych.tokenizer.input_processor import InputProcessor
    from triptych.tokenizer.loading import load_served_model

    file = io.BytesIO()
    PIL.Image.radial_gradient("L").resize((150, 90)).save(file, "PNG")
    messages = [message("user", image(file.getvalue()), "What is this?")]
    input_processor = InputProcessor(load_served_model(family, settings), settings)
    request = input_processor.build_request(GenerateRequest(messages=messages))
    arrays = [array for item in request.media for array in item.preprocess().values()]
    assert arrays
    return hashlib.sha256(
        repr(request.prompt).encode() + b"".join(array.tobytes() for array in arrays)
    ).hexdigest()


if __name__ == "__main__":
    print(*map(digest, sys.argv[1:]))
    assert sys.modules["torch"] is None
