"""The gateway's own metrics, and /metrics, which may add those of the stages."""

import asyncio
from contextlib import suppress

import grpc
from fastapi import Response
from prometheus_client import Counter
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triptych.core.settings import Settings
from triptych.internal.v1.stage_pb2 import GetMetricsRequest
from triptych.internal.v1.stage_pb2_grpc import StageServiceStub
from triptych.rpc.channels import call_options, open_channel
from triptych.telemetry import metrics

_SCRAPE_SECONDS = 2
_RESPONSES = Counter("triptych_http_responses", "Responses to POST requests.", ["status"])


class CountResponses:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                _RESPONSES.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, send_and_count if scope.get("method") == "POST" else send)


class Scraper:
    def __init__(self, settings: Settings) -> None:
        self._stages = [StageServiceStub(open_channel(each, settings)) for each in settings.metrics_from]
        self._key = next(iter(settings.api_key), None)

    async def scrape(self) -> Response:
        texts = await asyncio.gather(*map(self._text, range(len(self._stages))))
        return Response(await asyncio.to_thread(metrics.exposition, texts), media_type=metrics.CONTENT_TYPE)

    async def _text(self, index: int) -> str:
        """Nothing for a stage that is down."""
        options = call_options(self._key)
        options["timeout"] = _SCRAPE_SECONDS
        with suppress(grpc.aio.AioRpcError):
            return (await self._stages[index].GetMetrics(GetMetricsRequest(), **options)).text.decode()
        return ""
