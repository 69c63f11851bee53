"""A small typed client for Triptych's gRPC API. A call that fails raises `grpc.RpcError`.

Example:
    with Client("127.0.0.1:50051") as client:
        question = message("user", image("cat.jpg", detail="low"), "What is this?")
        for delta in client.generate([question], temperature=0):
            print(delta.text, end="")
"""

from triptych.client._async import AsyncClient
from triptych.client._messages import (
    Embeddings,
    Sampling,
    Transcription,
    audio,
    document,
    image,
    message,
    video,
)
from triptych.client._pooling import Pooling, RankedDocument
from triptych.client._sync import Client

__all__ = [
    "AsyncClient",
    "Client",
    "Embeddings",
    "Pooling",
    "RankedDocument",
    "Sampling",
    "Transcription",
    "audio",
    "document",
    "image",
    "message",
    "video",
]
