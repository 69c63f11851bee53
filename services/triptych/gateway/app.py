"""Builds the FastAPI apps from the routes and the middleware, and holds the routes that only report state."""

import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp

from triptych.core.admission import Admission
from triptych.core.api_keys import ApiKeys
from triptych.core.limits import MAX_FORM_FIELDS
from triptych.core.request_ids import REQUEST_ID_HEADER
from triptych.core.settings import Settings
from triptych.gateway import chat, completions, tokenization
from triptych.gateway.dialects import messages, responses
from triptych.gateway.errors import ERROR_RESPONSES, add_error_handlers
from triptych.gateway.exchange import SERVER_TIMING_HEADER, ExchangeMiddleware
from triptych.gateway.generation import UNENFORCED_KEYWORDS_HEADER
from triptych.gateway.keepalive import KeepaliveMiddleware
from triptych.gateway.metrics import MetricsScraper
from triptych.gateway.middleware import (
    AdmissionMiddleware,
    AuthenticationMiddleware,
    CancellationMiddleware,
    RequestIdMiddleware,
    ResponseCountMiddleware,
)
from triptych.gateway.playground import routes as playground
from triptych.gateway.pooling import embeddings, scoring
from triptych.gateway.remote_models import RemoteModel, RemoteModels
from triptych.gateway.speech import transcriptions
from triptych.gateway.speech.realtime import serve_realtime
from triptych.gateway.unknown_fields import IGNORED_PARAMETERS_HEADER, UnknownFieldsMiddleware
from triptych.rpc.capabilities import input_names, task_names
from triptych.telemetry.metrics import publish_busy_seconds, publish_requests

_TELEMETRY: Any = {
    "metrics": False,
    "logs": False,
    "operation_spans": False,
    "exclude": lambda scope: scope.get("method") != "POST",
}
"""The settings of FastAPI's OpenTelemetry support: one span for each POST request, and nothing else."""
_PUBLIC_PATHS = ("/health", "/ping", "/metrics", "/docs", "/openapi.json")
"""The paths that need no API key."""
_FORM_LIMITS: Any = {"max_fields": MAX_FORM_FIELDS, "max_files": MAX_FORM_FIELDS}


def build_app(models: RemoteModels, scraper: MetricsScraper, settings: Settings) -> ASGIApp:
    """Builds the app that `--port` serves: every route, behind the middleware."""
    app = build_api(models, scraper, settings)
    max_requests = settings.max_concurrent_requests * len(settings.tokenizer_address)
    admission = Admission(max_requests, settings.max_queued_bytes)
    publish_requests(admission)
    publish_busy_seconds()
    # The middleware that is added last is the first to see a request.
    app.add_middleware(KeepaliveMiddleware, interval=settings.stream_keepalive_seconds)
    app.add_middleware(CancellationMiddleware)
    if not settings.strict_parameters:
        app.add_middleware(UnknownFieldsMiddleware)
    app.add_middleware(AdmissionMiddleware, admission=admission, settings=settings)
    app.add_middleware(
        AuthenticationMiddleware,
        keys=ApiKeys(settings.api_key),
        public_paths=_PUBLIC_PATHS + (playground.PATHS if settings.playground else ()),
        root_path=settings.root_path,
    )
    app.add_middleware(ExchangeMiddleware, settings=settings)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_credentials=settings.allow_credentials,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[
                REQUEST_ID_HEADER,
                IGNORED_PARAMETERS_HEADER,
                UNENFORCED_KEYWORDS_HEADER,
                SERVER_TIMING_HEADER,
                "retry-after",
            ],
        )
    # These two wrap the app from outside, so that they also see the 500 for an unhandled exception.
    return RequestIdMiddleware(ResponseCountMiddleware(app))


def build_api(models: RemoteModels, scraper: MetricsScraper, settings: Settings) -> FastAPI:
    """Builds a FastAPI app with every route and no middleware."""
    app = FastAPI(
        title="Triptych",
        version=version("triptych"),
        redoc_url=None,
        responses=ERROR_RESPONSES,
        telemetry=_TELEMETRY,
        form_limits=_FORM_LIMITS,
    )
    # uvicorn's `root_path` option would refuse the requests of a proxy that does not strip the prefix.
    app.root_path = settings.root_path
    app.state.remote_models = models
    app.state.max_json_depth = settings.max_json_depth
    add_error_handlers(app)

    # This dependency only gives /docs a place to enter the key. AuthenticationMiddleware checks it.
    dependencies = [Depends(HTTPBearer(auto_error=False))] if settings.api_key else []
    routers = (
        chat.router,
        completions.router,
        responses.router,
        messages.router,
        embeddings.router,
        scoring.router,
        transcriptions.router,
        tokenization.router,
        _build_info_router(models),
    )
    for router in routers:
        app.include_router(router, dependencies=dependencies)
    _add_probe_routes(app, models, scraper)
    for method in ("GET", "POST"):
        app.add_api_route(
            "/ping",
            _health_route(models),
            methods=[method],
            name="ping",
            description="Answers as /health does, under the name that SageMaker uses.",
        )
    if settings.playground:
        playground.add_playground(app)

    @app.websocket("/v1/realtime")
    async def realtime(websocket: WebSocket) -> None:
        await serve_realtime(websocket, models, settings)

    return app


def build_health_app(models: RemoteModels, scraper: MetricsScraper) -> ASGIApp:
    """Builds the app that `--health-port` serves, which has only /health and /metrics."""
    app = FastAPI(openapi_url=None, telemetry=_TELEMETRY)
    add_error_handlers(app)
    _add_probe_routes(app, models, scraper)
    return app


def _add_probe_routes(app: FastAPI, models: RemoteModels, scraper: MetricsScraper) -> None:
    """Adds /metrics and /health to `app`."""
    app.add_api_route("/metrics", scraper.scrape, name="metrics", response_class=PlainTextResponse)

    app.add_api_route("/health", _health_route(models))


def _health_route(models: RemoteModels) -> Callable[[], Awaitable[dict[str, str]]]:
    async def health() -> dict[str, str]:
        """Returns 200 if every model can take requests, and 503 with the reason otherwise."""
        models.require_ready()
        return {"status": "ready"}

    return health


def _build_info_router(models: RemoteModels) -> APIRouter:
    """Builds the routes /v1/models and /version."""
    router = APIRouter()
    start_time = int(time.time())

    def model_card(name: str, model: RemoteModel) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": start_time,
            "owned_by": "triptych",
            "root": model.name,
            "max_model_len": model.info.max_model_len,
            "inputs": input_names(model.info),
            "tasks": task_names(model.info),
            "grpc_port": model.info.grpc_port,
        }

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """Lists the served models, with an entry for each name and alias."""
        cards = [model_card(name, model) for model in models.all for name in model.names]
        return {"object": "list", "data": cards}

    @router.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        """Describes one served model."""
        if not model:
            return await list_models()
        return model_card(model, models.find(model))

    @router.get("/version")
    async def get_version() -> dict[str, str]:
        """Returns the server's version."""
        return {"version": version("triptych")}

    return router
