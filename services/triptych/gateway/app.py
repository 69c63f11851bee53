"""The routes, and the guards before them."""

import time
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Form, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp

from triptych.core.admission import Admission
from triptych.core.api_keys import ApiKeys
from triptych.core.request_ids import HEADER
from triptych.core.settings import Settings
from triptych.gateway.backends import Backend, Backends
from triptych.gateway.chat import ChatDialect
from triptych.gateway.completions import CompletionDialect
from triptych.gateway.errors import ERROR_RESPONSES, add_error_handlers
from triptych.gateway.generation import generate
from triptych.gateway.guards.hangups import CancelOnHangup
from triptych.gateway.guards.json_bodies import BoundedJsonRoute
from triptych.gateway.guards.keys import RequireKey
from triptych.gateway.guards.limits import Limits
from triptych.gateway.guards.request_ids import RequestIds
from triptych.gateway.metrics import CountResponses, Scraper
from triptych.gateway.requests.chat import ChatRequest
from triptych.gateway.requests.completion import CompletionRequest
from triptych.gateway.speech.files import AudioForm, transcribe
from triptych.gateway.speech.realtime import serve_realtime
from triptych.gateway.tokenization import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from triptych.telemetry.metrics import publish_requests

_Upload = Annotated[AudioForm, Form(media_type="multipart/form-data")]
_TELEMETRY: Any = {
    "metrics": False,
    "logs": False,
    "operation_spans": False,
    "exclude": lambda scope: scope.get("method") != "POST",
}


def make_api(backends: Backends, scraper: Scraper, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="Triptych",
        version=version("triptych"),
        redoc_url=None,
        responses=ERROR_RESPONSES,
        telemetry=_TELEMETRY,
    )
    # The server's own option would refuse a proxy that leaves the path on.
    app.root_path = settings.root_path
    app.state.max_json_depth = settings.max_json_depth
    # This only gives /docs a place to enter the key, which RequireKey checks.
    described = [Depends(HTTPBearer(auto_error=False))] if settings.api_key else []
    app.include_router(_model_routes(backends), dependencies=described)
    _add_probes(app, backends, scraper)

    @app.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        await serve_realtime(socket, backends, settings)

    return app


def make_app(backends: Backends, scraper: Scraper, settings: Settings) -> ASGIApp:
    app = make_api(backends, scraper, settings)
    # The last added is the first to see a request.
    app.add_middleware(CancelOnHangup)
    admission = Admission(
        settings.max_concurrent_requests * len(settings.tokenizer_address), settings.max_queued_bytes
    )
    publish_requests(admission)
    app.add_middleware(Limits, admission, settings)
    app.add_middleware(RequireKey, ApiKeys(settings.api_key), settings.root_path)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_credentials=settings.allow_credentials,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[HEADER, "retry-after"],
        )
    return RequestIds(CountResponses(app))


def make_health_app(backends: Backends, scraper: Scraper) -> ASGIApp:
    app = FastAPI(openapi_url=None, telemetry=_TELEMETRY)
    _add_probes(app, backends, scraper)
    return app


def _add_probes(app: FastAPI, backends: Backends, scraper: Scraper) -> None:
    add_error_handlers(app)
    app.get("/metrics", name="metrics", response_class=PlainTextResponse)(scraper.scrape)

    @app.get("/health")
    async def health() -> dict[str, str]:
        backends.require_ready()
        return {"status": "ready"}


def _model_routes(backends: Backends) -> APIRouter:
    routes, started = APIRouter(route_class=BoundedJsonRoute), int(time.time())

    def describe(name: str, backend: Backend) -> dict[str, Any]:
        fields = {"id": name, "object": "model", "created": started, "owned_by": "triptych"}
        return fields | {"max_model_len": backend.model.max_model_len}

    @routes.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        return await generate(backends.find(request.model), request, ChatDialect(bool(request.logprobs)))

    @routes.post("/v1/completions")
    async def create_completion(request: CompletionRequest) -> Response:
        backend = backends.find(request.model)
        return await generate(backend, request, await CompletionDialect.of(backend, request))

    @routes.post("/v1/audio/transcriptions")
    async def create_transcription(form: _Upload) -> Response:
        return await transcribe(backends.find_hearing(form.model), form)

    @routes.post("/v1/audio/translations")
    async def create_translation(form: _Upload) -> Response:
        return await transcribe(backends.find_hearing(form.model), form, translate=True)

    @routes.post("/tokenize")
    async def create_tokens(request: TokenizeRequest) -> Response:
        return JSONResponse(await tokenize(backends.find(request.model), request))

    @routes.post("/detokenize")
    async def create_text(request: DetokenizeRequest) -> dict[str, str]:
        return {"prompt": await detokenize(backends.find(request.model), request)}

    @routes.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [describe(name, each) for each in backends.all for name in each.names],
        }

    @routes.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        return describe(model, backends.find(model)) if model else await list_models()

    @routes.get("/version")
    async def get_version() -> dict[str, str]:
        return {"version": version("triptych")}

    return routes
