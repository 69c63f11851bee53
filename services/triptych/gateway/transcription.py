"""/v1/audio/transcriptions."""

import math
from typing import ClassVar, Literal

from fastapi import UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse, Response

from triptych.core.errors import renaming
from triptych.gateway.backends import Backend
from triptych.gateway.requests.parameters import Parameters, Text
from triptych.rpc.channels import owning, send
from triptych.rpc.tensors import CHUNK_BYTES
from triptych.v1.inference_pb2 import TranscribeRequest, TranscriptionConfig


class TranscriptionForm(Parameters):
    without_effect = ("chunking_strategy", "user")
    neutral: ClassVar = {"prompt": ("",), "stream": ("false", "False")}

    file: UploadFile
    model: str
    language: Text | None = None
    temperature: float | None = None
    response_format: Literal["json", "text"] = "json"


async def transcribe(backend: Backend, form: TranscriptionForm) -> Response:
    form.refuse_unsupported()
    config = TranscriptionConfig(model=form.model, language=form.language or "", temperature=form.temperature)
    call = backend.inference.Transcribe(**backend.call_options())
    with renaming({"audio": "file"}), owning(call, "tokenizer"):
        await send(call, TranscribeRequest(config=config))
        while not call.done() and (audio := await form.file.read(CHUNK_BYTES)):
            await send(call, TranscribeRequest(audio=audio))
        await call.done_writing()
        pieces = [piece async for piece in call]
    text = "".join(piece.text for piece in pieces)
    if form.response_format == "text":
        return PlainTextResponse(text + "\n")
    seconds = math.ceil(pieces[-1].summary.duration_seconds)
    return JSONResponse({"text": text, "usage": {"type": "duration", "seconds": seconds}})
