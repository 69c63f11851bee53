"""Starts an encoder."""

import functools
import logging

import torch

from triptych.core.errors import StartupError
from triptych.core.machine import require_memory
from triptych.core.settings import ENCODER, Settings
from triptych.core.shared_cores import SharedCores
from triptych.core.watchdog import Watchdog
from triptych.encoder.batcher import Batcher
from triptych.encoder.cache import EncoderCache
from triptych.encoder.server import EncoderServicer
from triptych.encoder.streams import StreamSlots
from triptych.internal.v1 import encoder_pb2, encoder_pb2_grpc, stage_pb2
from triptych.kernels.selection import load_kernels
from triptych.models.family import Family, StreamTower, Tower, TowerStream
from triptych.models.footprint import encoder_footprint
from triptych.models.registry import open_family
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer

logger = logging.getLogger(__name__)


def load(settings: Settings) -> tuple[Family, Tower | StreamTower]:
    require_free_port(settings)
    family = open_family(settings)
    if not family.media:
        raise StartupError(f"{settings.model} reads only text, so it needs no encoder")
    require_memory(encoder_footprint(family, settings))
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
    server, watchdog = Server(settings), Watchdog(settings.step_timeout)
    batcher = Batcher(tower, watchdog, SharedCores(settings.shared_cores_file))
    cache = EncoderCache(settings.encoder_cache_bytes, batcher.encode)
    slots = StreamSlots(settings.max_encoder_streams) if family.stream_values else None

    def counters() -> dict[str, int]:
        return cache.counters() | batcher.counters() | (slots.counters() if slots else {})

    encoder_pb2_grpc.add_EncoderServiceServicer_to_server(EncoderServicer(cache, batcher, slots), server.grpc)
    StageServicer(ENCODER, family.checkpoint.identity, settings.compute_dtype, watchdog, counters).add_to(
        server
    )
    await server.run([encoder_pb2.DESCRIPTOR, stage_pb2.DESCRIPTOR], lambda: watchdog.healthy)
