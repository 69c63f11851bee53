"""Starts an encoder."""

import functools
import logging
from collections.abc import Callable

import torch

from triptych.core.errors import StartupError
from triptych.core.settings import ENCODER, Settings
from triptych.core.shared_cores import SharedCores
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.disk import DiskCache
from triptych.encoder.server import EncoderServicer
from triptych.encoder.streams import StreamSlots
from triptych.internal.v1 import encoder_pb2, encoder_pb2_grpc, stage_pb2
from triptych.kernels.selection import load_kernels
from triptych.models.family import Family, StreamTower, Tower, TowerStream
from triptych.models.inspection import open_checked
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer
from triptych.telemetry import metrics

logger = logging.getLogger(__name__)


def load(settings: Settings) -> tuple[Family, Tower | StreamTower]:
    require_free_port(settings)
    family = open_checked(settings, ENCODER)
    if not family.media:
        raise StartupError(f"{settings.model} reads only text, so it needs no encoder")
    kernels = load_kernels(settings)
    logger.info("loading the tower for the kernels: %s", kernels.name)
    tower: Tower | StreamTower
    if family.stream_values:
        tower = family.load_stream_tower(
            kernels, settings.max_num_encoder_tokens, settings.max_encoder_streams
        )
        encode = functools.partial(tower.encode, streams=[TowerStream(0)])
    else:
        tower = family.load_tower(kernels, settings.max_num_encoder_tokens)
        encode = functools.partial(tower.encode)
    logger.info("warming up")
    if not encode(torch.zeros(1, *tower.tile_shape)).isfinite().all():
        raise StartupError(
            f"the encoder's warm-up failed: the embeddings are not finite in {settings.compute_dtype}"
        )
    return family, tower


async def serve(settings: Settings, loaded: tuple[Family, Tower | StreamTower]) -> None:
    family, tower = loaded
    server, folder = Server(settings), settings.encoder_cache_dir
    batcher = Batcher(tower, server.watchdog, SharedCores(settings.shared_cores_file))
    disk = DiskCache(folder, settings.encoder_cache_dir_bytes) if folder else None
    cache = EncoderCache(settings.encoder_cache_bytes, batcher.encode, disk)
    slots = StreamSlots(settings.max_encoder_streams) if family.stream_values else None

    def counters() -> dict[str, int]:
        return cache.counters() | batcher.counters() | (slots.counters() if slots else {})

    encoder_pb2_grpc.add_EncoderServiceServicer_to_server(EncoderServicer(cache, batcher, slots), server.grpc)
    StageServicer(server, ENCODER, family.identity, settings, counters).add_to_server()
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
    metrics.counter("triptych_encoder_tiles", "Tiles put through the tower.", total("encoded_tiles"))
    help = "Requests for embeddings, by where they were found."
    for result, name in (("memory", "cache_hits"), ("disk", "disk_hits"), ("miss", "misses")):
        metrics.counter("triptych_encoder_cache_lookups", help, total(name), result=result)
