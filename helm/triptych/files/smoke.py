"""The `helm test` script, which sends each model one request over gRPC and one through the gateway.

Its arguments are the gateway's URL, followed by each model's gRPC address.
"""

import base64
import io
import os
import sys

import httpx
import numpy as np
import soundfile

from triptych.client import Client, audio, message
from triptych.v1.inference_pb2 import MODALITY_AUDIO, TASK_SCORE

SAMPLING_RATE = 16_000
MAX_TOKENS = 4
TIMEOUT_SECONDS = 300


def make_wav() -> bytes:
    """Returns one second of a rising tone. A steady tone would be skipped before it reached the model."""
    sample_indices = np.arange(SAMPLING_RATE)
    samples = 0.3 * np.sin(sample_indices**2 / 20_000)
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, SAMPLING_RATE, format="WAV")
    return buffer.getvalue()


def check_model(gateway_url: str, grpc_address: str, api_key: str) -> None:
    """Sends a request of the model's kind over both APIs. Raises if either fails."""
    with Client(grpc_address, api_key=api_key) as client:
        model = client.get_model(timeout=60)
        if TASK_SCORE in model.tasks:
            client.score("Hello", "Hello", timeout=TIMEOUT_SECONDS)
            route = "/v1/score"
            body = {"queries": "Hello", "documents": "Hello"}
        else:
            wav = make_wav()
            takes_audio = MODALITY_AUDIO in model.modalities
            messages = [message("user", audio(wav) if takes_audio else "Hello")]
            list(client.generate(messages, max_tokens=MAX_TOKENS, timeout=TIMEOUT_SECONDS))
            audio_part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode()}}
            content = [audio_part] if takes_audio else "Hello"
            route = "/v1/chat/completions"
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": MAX_TOKENS}

    response = httpx.post(
        gateway_url + route,
        json={"model": model.name, **body},
        headers={"Authorization": f"Bearer {api_key}"},
        timeout=TIMEOUT_SECONDS,
    )
    response.raise_for_status()
    print(f"{model.name} answers over gRPC and REST")


def main() -> None:
    gateway_url, *grpc_addresses = sys.argv[1:]
    api_keys = os.environ.get("TRIPTYCH_API_KEY", "").split()
    api_key = api_keys[0] if api_keys else "none"
    for grpc_address in grpc_addresses:
        check_model(gateway_url, grpc_address, api_key)


if __name__ == "__main__":
    main()
