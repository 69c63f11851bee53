"""GET /metrics: the gateway's own metrics, merged with those of the stages at `--metrics-from`."""

import asyncio
from typing import Any

import grpc
from fastapi import Response

from triptych.core.settings import Settings
from triptych.gateway.remote_models import authenticated_call_options
from triptych.internal.v1.stage_pb2 import GetMetricsRequest
from triptych.internal.v1.stage_pb2_grpc import StageServiceStub
from triptych.rpc.channels import open_channel
from triptych.telemetry import metrics

_SCRAPE_TIMEOUT_SECONDS = 2


class MetricsScraper:
    """Fetches the stages' metrics over gRPC, so that one Prometheus target covers `triptych serve`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stubs = [StageServiceStub(open_channel(address, settings)) for address in settings.metrics_from]

    async def scrape(self) -> Response:
        """Returns the server's metrics in Prometheus's text format."""
        stage_texts = await asyncio.gather(*map(self._scrape_stage, self._stubs))
        body = await asyncio.to_thread(metrics.exposition, stage_texts)
        return Response(body, media_type=metrics.CONTENT_TYPE)

    async def _scrape_stage(self, stub: Any) -> str:
        """Returns one stage's metrics, or the empty string if the stage is down."""
        options = authenticated_call_options(self._settings)
        options["timeout"] = _SCRAPE_TIMEOUT_SECONDS
        try:
            response = await stub.GetMetrics(GetMetricsRequest(), **options)
        except grpc.aio.AioRpcError:
            return ""
        return str(response.text.decode())
