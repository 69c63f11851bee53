"""Compares the plan of `triptych check` with each process's resident memory after some requests.

Run it as `PYTHONPATH=tests python benchmarks/memory.py MODEL...`. A cache takes its pages only as it fills,
so the caches are made small.
"""

import sys

from support import audio_files, image_files
from support.processes import Serve, service_of
from triptych.client import image, message
from triptych.core.settings import Settings
from triptych.core.sizes import MIB
from triptych.models.planning.memory_plan import gateway_plan, host_plan
from triptych.models.registry import open_family
from triptych.v1.inference_pb2 import MODALITY_IMAGE, TASK_SCORE, TASK_TRANSCRIBE, RawPrompt

KV_CACHE_BYTES = 96 * MIB
TEXT = "The quick brown fox jumps over the lazy dog. " * 6


def send_requests(client):
    model = client.get_model()
    pictures = [image(image_files.noise(seed, (640, 480))) for seed in range(2)]
    pictures = pictures if MODALITY_IMAGE in model.modalities else []
    if TASK_TRANSCRIBE in model.tasks:
        list(client.transcribe(audio_files.speak(TEXT * 3)))
    elif TASK_SCORE in model.tasks:
        client.score("fox", [*pictures, *(f"{index} {TEXT[:200]}" for index in range(64))])
    else:
        for content in [*pictures, TEXT * 15]:
            prompt = RawPrompt(text=content) if isinstance(content, str) else [message("user", content)]
            list(client.generate(prompt, max_tokens=16))


def compare(model):
    """Returns the planned and the resident bytes of each service."""
    settings = Settings(model, device="cpu", kv_cache_memory_bytes=KV_CACHE_BYTES, encoder_cache_bytes=0)
    family = open_family(settings)
    with Serve(
        model, f"--kv-cache-memory-bytes={KV_CACHE_BYTES}", "--encoder-cache-bytes=0", "--device=cpu"
    ) as server:
        send_requests(server.client())
        resident = {service_of(each): each.memory_info().rss for each in server.process.children()}
    plans = {
        service: gateway_plan() if service == "gateway" else host_plan(service, family, settings)
        for service in filter(None, resident)
    }
    return {service: (sum(plan.values()), resident[service]) for service, plan in plans.items()}


if __name__ == "__main__":
    for model in sys.argv[1:]:
        for service, (planned, resident) in compare(model).items():
            print(f"{model} {service}: {planned // MIB} of {resident // MIB} MiB, {planned / resident:.2f}")
