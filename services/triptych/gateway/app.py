"""The routes."""

import asyncio
import time
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Form
from fastapi.responses import Response

from triptych.core.errors import Unavailable
from triptych.gateway.backends import Backend, Backends
from triptych.gateway.body_limit import BodyLimit
from triptych.gateway.chat import complete
from triptych.gateway.chat_request import ChatRequest
from triptych.gateway.errors import add_error_handlers
from triptych.gateway.hangups import CancelOnHangup
from triptych.gateway.transcription import TranscriptionForm, transcribe


def make_app(backends: Backends) -> FastAPI:
    started = int(time.time())
    app = FastAPI(
        title="Triptych",
        version=version("triptych"),
        redoc_url=None,
        telemetry={
            "metrics": False,
            "logs": False,
            "operation_spans": False,
            "exclude": lambda scope: scope.get("method") != "POST",
        },
    )
    app.add_middleware(CancelOnHangup)
    app.add_middleware(BodyLimit)
    add_error_handlers(app)

    def describe(name: str, backend: Backend) -> dict[str, Any]:
        assert backend.model
        fields = {"id": name, "object": "model", "created": started, "owned_by": "triptych"}
        return fields | {"max_model_len": backend.model.max_model_len}

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        return await complete(await backends.find(request.model), request)

    @app.post("/v1/audio/transcriptions")
    async def create_transcription(
        form: Annotated[TranscriptionForm, Form(media_type="multipart/form-data")],
    ) -> Response:
        return await transcribe(await backends.find(form.model), form)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        await backends.refresh()
        return {
            "object": "list",
            "data": [describe(name, each) for each in backends.all for name in each.names],
        }

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        return describe(model, await backends.find(model))

    @app.get("/health")
    async def health() -> dict[str, str]:
        ready = await asyncio.gather(*(backend.is_ready() for backend in backends.all))
        waiting = [
            (each.names or [each.address])[0] for each, ok in zip(backends.all, ready, strict=True) if not ok
        ]
        if waiting:
            raise Unavailable(f"not ready: {', '.join(waiting)}")
        return {"status": "ready"}

    @app.get("/version")
    async def get_version() -> dict[str, str]:
        return {"version": app.version}

    return app
