"""Starts a decoder."""

import logging
from dataclasses import replace

import torch

from triptych.core.errors import StartupError
from triptych.core.prompt import MediaSpan, Prompt, SpanUse
from triptych.core.sampling import SamplingParams
from triptych.core.settings import DECODER, Settings
from triptych.core.shared_cores import SharedCores
from triptych.decoder.engine import Engine, plan_capacity
from triptych.decoder.execution.grammar import GrammarCompiler
from triptych.decoder.execution.group import Group
from triptych.decoder.execution.runner import Order
from triptych.decoder.loop import EngineLoop
from triptych.decoder.server import DecoderServicer
from triptych.decoder.timeline import publish_metrics
from triptych.internal.v1 import decoder_pb2, decoder_pb2_grpc, stage_pb2
from triptych.kernels.selection import load_kernels
from triptych.models.family import Family
from triptych.models.inspection import open_checked
from triptych.models.language_model import LanguageModel
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer

logger = logging.getLogger(__name__)

_WARM_UP_ID = -1


def load_engine(family: Family, settings: Settings) -> Engine:
    ranks = settings.tensor_parallel_size
    group = (
        Group(replace(settings, model=str(family.checkpoint.folder), revision=None)) if ranks > 1 else None
    )
    kernels = load_kernels(settings, ranks)
    logger.info("loading the language model for the kernels: %s", kernels.name)
    model = family.load_language_model(
        kernels, settings.max_num_batched_tokens, group.ranks if group else None
    )
    capacity = plan_capacity(model, settings, settings.context_length(family.context_length))
    logger.info(
        "warming up, with a KV cache of %d tokens and requests of up to %d",
        capacity.blocks * capacity.block_size,
        capacity.longest_request,
    )
    if group:
        group.assemble(capacity)
    engine = Engine(model, capacity, SharedCores(settings.shared_cores_file), group)
    _warm_up(engine, model)
    return engine


def _warm_up(engine: Engine, model: LanguageModel) -> None:
    rows = model.cache_spec.cross_length
    spans = (MediaSpan("warm-up", 0, rows, SpanUse.CROSS_ATTEND),) if rows else ()
    if engine.scheduler.capacity.longest_request < 2:
        raise StartupError("--max-model-len must be at least 2")
    engine.add(_WARM_UP_ID, Order(Prompt((0,), spans), SamplingParams(max_tokens=1)))
    if spans:
        engine.scheduler.schedule()
        engine.supply(_WARM_UP_ID, 0, torch.zeros(rows, model.hidden_size))
    for failure in engine.run(engine.scheduler.schedule()).failures.values():
        raise StartupError(f"the decoder's warm-up failed: {failure}")


def load(settings: Settings) -> tuple[Family, Engine, GrammarCompiler]:
    require_free_port(settings)
    family = open_checked(settings, DECODER)
    return family, load_engine(family, settings), GrammarCompiler(family)


async def serve(settings: Settings, loaded: tuple[Family, Engine, GrammarCompiler]) -> None:
    family, engine, grammars = loaded
    server = Server(settings)
    if engine.group:
        engine.group.on_failure = server.watchdog.die
    loop = EngineLoop(engine, server.watchdog, settings.stream_interval_ms / 1000)
    decoder_pb2_grpc.add_DecoderServiceServicer_to_server(DecoderServicer(loop, grammars), server.grpc)
    StageServicer(server, DECODER, family.identity, settings, engine.counters).add_to_server()
    publish_metrics(engine)
    await server.run([decoder_pb2.DESCRIPTOR, stage_pb2.DESCRIPTOR], lambda: True)
