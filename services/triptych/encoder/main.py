"""Starts an encoder: `load` runs before the event loop exists, and `serve` runs in it."""

from collections.abc import Callable
from dataclasses import dataclass

from triptych.core.limits import ENCODER_INPUT_BUDGET_BYTES
from triptych.core.settings import ENCODER, Settings
from triptych.core.shared_cores import SharedCores
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.disk_cache import DiskCache
from triptych.encoder.input_budget import InputBudget
from triptych.encoder.loading import load_towers
from triptych.encoder.servicer import EncoderServicer
from triptych.encoder.streams import StreamPool
from triptych.encoder.texts import TextEncoder
from triptych.internal.v1 import encoder_pb2, encoder_pb2_grpc, stage_pb2
from triptych.kernels.interface import Kernels
from triptych.models.family import Family
from triptych.models.planning.inspection import open_and_check
from triptych.models.towers.interface import StreamingTower, Tower
from triptych.models.towers.text import TextTower
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer
from triptych.telemetry import metrics


@dataclass(frozen=True)
class LoadedModel:
    """What `load` hands to `serve`."""

    family: Family
    settings: Settings
    """The encoder's settings, with its device and its share of a GPU decided."""
    kernels: Kernels
    towers: dict[str, Tower | StreamingTower]
    """The tower of each modality, and any of "text"."""


def load(settings: Settings) -> LoadedModel:
    """Checks the ports and the checkpoint, and then loads the towers."""
    require_free_port(settings)
    family, settings = open_and_check(settings, ENCODER)
    kernels, towers = load_towers(family, settings)
    return LoadedModel(family, settings, kernels, towers)


async def serve(_: Settings, model: LoadedModel) -> None:
    """Serves the towers over gRPC until the server is stopped."""
    settings = model.settings
    server = Server(settings, get_progress=model.kernels.progress)
    batcher = Batcher(server.watchdog, SharedCores.from_settings(settings))
    disk_cache = None
    if settings.encoder_cache_dir:
        dtype = model.family.dtype(settings)
        disk_cache = DiskCache(settings.encoder_cache_dir, settings.encoder_cache_dir_bytes, dtype)
    input_budget = InputBudget(ENCODER_INPUT_BUDGET_BYTES)
    cache = EncoderCache(settings.encoder_cache_bytes, input_budget, disk_cache)
    media_towers = dict(model.towers)
    text_tower = media_towers.pop("text", None)
    text_encoder = None
    if isinstance(text_tower, TextTower):
        text_encoder = TextEncoder(text_tower, cache, input_budget, batcher)
    # EncodeStream names no modality, so it serves the first streaming tower.
    streaming_towers = [tower for tower in model.towers.values() if isinstance(tower, StreamingTower)]
    stream_pool = StreamPool(streaming_towers[0], settings.max_encoder_streams) if streaming_towers else None

    def counters() -> dict[str, int]:
        stream_counters = stream_pool.counters() if stream_pool else {}
        text_counters = text_encoder.counters() if text_encoder else {}
        return cache.counters() | batcher.counters() | stream_counters | text_counters

    servicer = EncoderServicer(media_towers, cache, batcher, stream_pool, text_encoder)
    encoder_pb2_grpc.add_EncoderServiceServicer_to_server(servicer, server.grpc)
    StageServicer(server, ENCODER, model.family.fingerprint, settings, counters).add_to_server()
    _publish_metrics(counters)
    await server.run([encoder_pb2.DESCRIPTOR, stage_pb2.DESCRIPTOR], lambda: True)
    if disk_cache:
        await disk_cache.flush()


def _publish_metrics(counters: Callable[[], dict[str, int]]) -> None:
    """Registers the encoder's Prometheus metrics, which read the status counters at each scrape."""

    def sum_of(*names: str) -> Callable[[], int]:
        return lambda: sum(counters().get(name, 0) for name in names)

    metrics.gauge(
        "triptych_encoder_backlog",
        "Items and texts being fetched, queued or encoded, and streams that wait for a place.",
        sum_of("items_in_flight", "texts_in_flight", "waiting_streams"),
    )
    metrics.gauge("triptych_encoder_cache_bytes", "Embeddings held in memory.", sum_of("cache_bytes"))
    metrics.counter(
        "triptych_encoder_tiles",
        "Image crops, audio windows, audio steps and groups of texts encoded.",
        sum_of("encoded_sequences"),
    )
    for result, counter_name in {"memory": "cache_hits", "disk": "disk_hits", "miss": "misses"}.items():
        metrics.counter(
            "triptych_encoder_cache_lookups",
            "Requests for embeddings, by where they were found.",
            sum_of(counter_name),
            result=result,
        )
