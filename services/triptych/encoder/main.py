"""Starts an encoder."""

from collections.abc import Callable

from triptych.core.settings import ENCODER, Settings
from triptych.core.shared_cores import SharedCores
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.disk import DiskCache
from triptych.encoder.loading import load_tower
from triptych.encoder.servicer import EncoderServicer
from triptych.encoder.streams import StreamSlots
from triptych.internal.v1 import encoder_pb2, encoder_pb2_grpc, stage_pb2
from triptych.models.family import Family, StreamingTowerSpec
from triptych.models.planning.inspection import open_and_check
from triptych.models.towers.interface import StreamingTower, Tower
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer
from triptych.telemetry import metrics


def load(settings: Settings) -> tuple[Family, Settings, Tower | StreamingTower]:
    require_free_port(settings)
    family, settings = open_and_check(settings, ENCODER)
    return family, settings, load_tower(family, settings)


async def serve(_: Settings, loaded: tuple[Family, Settings, Tower | StreamingTower]) -> None:
    family, settings, tower = loaded
    server, folder = Server(settings), settings.encoder_cache_dir
    batcher = Batcher(tower, server.watchdog, SharedCores(settings.shared_cores_file))
    disk = DiskCache(folder, settings.encoder_cache_dir_bytes, family.dtype(settings)) if folder else None
    cache = EncoderCache(settings.encoder_cache_bytes, batcher.encode, disk)
    slots = (
        StreamSlots(settings.max_encoder_streams)
        if isinstance(family.towers[0], StreamingTowerSpec)
        else None
    )

    def counters() -> dict[str, int]:
        return cache.counters() | batcher.counters() | (slots.counters() if slots else {})

    encoder_pb2_grpc.add_EncoderServiceServicer_to_server(EncoderServicer(cache, batcher, slots), server.grpc)
    StageServicer(server, ENCODER, family.fingerprint, settings, counters).add_to_server()
    _publish_metrics(counters)
    await server.run([encoder_pb2.DESCRIPTOR, stage_pb2.DESCRIPTOR], lambda: True)
    if disk:
        await disk.flush()


def _publish_metrics(counters: Callable[[], dict[str, int]]) -> None:
    def total(*names: str) -> Callable[[], int]:
        return lambda: sum(counters().get(name, 0) for name in names)

    help = "Items being fetched, queued or encoded, and streams that wait for a place."
    metrics.gauge("triptych_encoder_backlog", help, total("items_in_flight", "waiting_streams"))
    metrics.gauge("triptych_encoder_cache_bytes", "Embeddings held in memory.", total("cache_bytes"))
    metrics.counter("triptych_encoder_tiles", "Tiles put through the tower.", total("encoded_sequences"))
    help = "Requests for embeddings, by where they were found."
    for result, name in (("memory", "cache_hits"), ("disk", "disk_hits"), ("miss", "misses")):
        metrics.counter("triptych_encoder_cache_lookups", help, total(name), result=result)
