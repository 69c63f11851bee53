"""Finds the pictures in a folder that best match a description.

triptych serve google/siglip-base-patch16-224
python examples/search_pictures.py photos "a cat on a sofa"
"""

import argparse
import base64
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from openai import BadRequestError, OpenAI

parser = argparse.ArgumentParser(description="Finds the pictures that best match a description.")
parser.add_argument("folder", type=Path)
parser.add_argument("query")
parser.add_argument("--model", default="google/siglip-base-patch16-224")
parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()
if not arguments.folder.is_dir():
    parser.error(f"{arguments.folder} is not a folder")
client = OpenAI(base_url=arguments.base_url, api_key="unused")


def embed(input: str | dict[str, str]) -> np.ndarray:
    return np.array(client.embeddings.create(model=arguments.model, input=[input]).data[0].embedding)


def similarity(path: Path) -> float | None:
    """Returns the cosine of a picture with the query, or None for a file that is not a picture."""
    try:
        # The server caches embeddings, so a second search of the folder is quick.
        return float(embed({"image": base64.b64encode(path.read_bytes()).decode()}) @ query)
    except BadRequestError:
        return None


query = embed(arguments.query)
paths = sorted(path for path in arguments.folder.rglob("*") if path.is_file())
with ThreadPoolExecutor(8) as pool:
    scores = dict(zip(paths, pool.map(similarity, paths), strict=True))
ranking = sorted(((score, path) for path, score in scores.items() if score is not None), reverse=True)
for score, path in ranking[:5]:
    print(f"{score:.3f} {path}")
