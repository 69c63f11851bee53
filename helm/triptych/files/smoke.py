"""For `helm test`: asks each model something through a gRPC stub, then through the gateway."""

import base64
import io
import os
import sys

import httpx
import numpy as np
import soundfile

from triptych.client import Client, audio, message
from triptych.v1.inference_pb2 import MODALITY_AUDIO

url, *addresses = sys.argv[1:]
key = next(iter(os.environ.get("TRIPTYCH_API_KEY", "").split()), "none")
# Steady sound would never reach the model.
soundfile.write(file := io.BytesIO(), 0.3 * np.sin(np.arange(16_000) ** 2 / 20_000), 16_000, format="WAV")
recording = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode()}}

for address in addresses:
    with Client(address, api_key=key) as client:
        model = client.get_model(timeout=60)
        hears = MODALITY_AUDIO in model.modalities
        question = message("user", audio(file.getvalue()) if hears else "Hello")
        list(client.generate([question], max_tokens=4, timeout=300))
    body = {"model": model.name, "messages": [{"role": "user", "content": [recording] if hears else "Hello"}]}
    headers = {"Authorization": f"Bearer {key}"}
    httpx.post(
        f"{url}/v1/chat/completions", json=body | {"max_tokens": 4}, headers=headers, timeout=300
    ).raise_for_status()
    print(f"{model.name} answers over gRPC and REST")
