"""Compares embedding through Triptych's HTTP API with sentence-transformers and ONNX Runtime as libraries.

Run it with the clients' environment: `.venv/clients/bin/python benchmarks/embeddings.py texts`, or `images`.
Each peer runs in float32 at several batch sizes, and its best counts. Texts are sorted by length for them.
"""

import argparse
import base64
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from sentence_transformers import SentenceTransformer

TRIPTYCH = Path(sys.prefix).parent / "bin/triptych"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SIGLIP = "google/siglip-base-patch16-224"
URL = "http://127.0.0.1:8411"
NUM_COMPARED = 64


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def batches(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(path, options)


def text_peers():
    """Returns each peer as a function of the texts and a batch size."""
    model = SentenceTransformer(MINILM)
    session = open_session(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    def run_onnx(texts, batch_size):
        vectors = np.empty((len(texts), 384), np.float32)
        for indices in batches(np.argsort(list(map(len, texts))), batch_size):
            inputs = model.tokenizer([texts[index] for index in indices], padding=True, return_tensors="np")
            states = session.run(None, dict(inputs))[0]
            vectors[indices] = (states * inputs["attention_mask"][..., None].astype(np.float32)).sum(axis=1)
        return unit(vectors)

    return {
        "sentence-transformers": lambda texts, size: model.encode(texts, batch_size=size),
        "ONNX Runtime": run_onnx,
    }


class PooledVision(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.SiglipModel.from_pretrained(SIGLIP).vision_model

    def forward(self, pixels):
        return self.model(pixels).pooler_output


def image_peers():
    """Returns each peer as a function of JPEG files and a batch size."""
    model = PooledVision().eval()
    processor = transformers.SiglipImageProcessorPil.from_pretrained(SIGLIP)
    with tempfile.NamedTemporaryFile() as file:
        names = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
        torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), file.name, dynamo=False, **names)
        session = open_session(file.name)

    def run(forward, jpegs, batch_size):
        vectors = []
        for batch in batches(jpegs, batch_size):
            images = [Image.open(io.BytesIO(jpeg)) for jpeg in batch]
            vectors.append(forward(processor(images, return_tensors="np").pixel_values))
        return unit(np.concatenate(vectors))

    return {
        "transformers": lambda *args: run(lambda pixels: model(torch.from_numpy(pixels)).numpy(), *args),
        "ONNX Runtime": lambda *args: run(lambda pixels: session.run(None, {"pixels": pixels})[0], *args),
    }


def measure_peer(run, inputs, batch_size):
    run(inputs[:8], batch_size)
    start = time.perf_counter()
    vectors = run(inputs, batch_size)
    return len(inputs) / (time.perf_counter() - start), vectors


def measure_server(model, flags, bench_flags, batch_sizes, inputs, expected):
    """Prints the rate of `triptych bench` on the same inputs, with the server's cache off."""
    command = [
        TRIPTYCH,
        "serve",
        model,
        "--port=8411",
        "--grpc-port=51411",
        "--encoder-cache-bytes=0",
        *flags,
    ]
    with subprocess.Popen([*command, "--log-level=warning"], stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            sample = [
                each if isinstance(each, str) else {"image": base64.b64encode(each).decode()}
                for each in inputs[:NUM_COMPARED]
            ]
            data = httpx.post(f"{URL}/v1/embeddings", json={"input": sample}, timeout=600).json()["data"]
            cosine = (
                (np.array([each["embedding"] for each in data]) * expected[:NUM_COMPARED]).sum(axis=1).min()
            )
            for batch_size in batch_sizes:
                bench = [
                    TRIPTYCH,
                    "bench",
                    *bench_flags,
                    f"--batch-size={batch_size}",
                    f"--base-url={URL}",
                    "--json=-",
                ]
                rate = json.loads(subprocess.check_output(bench, stderr=subprocess.DEVNULL))[
                    "embeddings_per_s"
                ]
                print(
                    f"Triptych {' '.join(flags)}, {batch_size} a request: {rate:.1f}/s, cosine {cosine:.6f}"
                )
        finally:
            server.terminate()


def main():
    # The workloads come from the project, which this environment does not have on its path.
    sys.path.insert(0, str(Path(__file__).parents[1] / "services"))
    from triptych.bench import workloads

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["texts", "images"])
    is_text = parser.parse_args().kind == "texts"
    rng = random.Random(0)
    inputs = (
        workloads.make_texts(rng, 1000, median_words=40) if is_text else workloads.make_images(rng, 64, [])
    )
    with torch.no_grad():
        for name, run in (text_peers() if is_text else image_peers()).items():
            for batch_size in (4, 16, 32) if is_text else (1, 8):
                rate, expected = measure_peer(run, inputs, batch_size)
                print(f"{name}, batches of {batch_size}: {rate:.1f}/s", flush=True)
    bench_flags = ["embed" if is_text else "embed-image", f"--num-prompts={len(inputs)}", "--input-words=40"]
    bench_flags += ["--max-concurrency=16", "--seed=0"]
    for flags in ([], ["--quantization=int8"]):
        measure_server(
            MINILM if is_text else SIGLIP,
            flags,
            bench_flags,
            (1, 8, 32) if is_text else (1,),
            inputs,
            expected,
        )


if __name__ == "__main__":
    main()
