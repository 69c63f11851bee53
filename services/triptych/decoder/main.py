"""Starts a decoder: `load` runs before the event loop, and `serve` on it."""

from typing import NamedTuple

from triptych.core.settings import DECODER, Settings
from triptych.decoder.engine import Engine
from triptych.decoder.engine_loop import EngineLoop
from triptych.decoder.execution.grammar import GrammarCompiler
from triptych.decoder.loading import load_engine
from triptych.decoder.metrics import publish_scheduler_metrics
from triptych.decoder.servicer import DecoderServicer
from triptych.internal.v1 import decoder_pb2, decoder_pb2_grpc, stage_pb2
from triptych.models.family import Family
from triptych.models.planning.inspection import open_and_check
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer


class LoadedDecoder(NamedTuple):
    family: Family
    engine: Engine
    grammar_compiler: GrammarCompiler


def load(settings: Settings) -> LoadedDecoder:
    """Checks the checkpoint, loads the language model and warms it up."""
    require_free_port(settings)
    family, settings = open_and_check(settings, DECODER)
    return LoadedDecoder(family, load_engine(family, settings), GrammarCompiler(family))


async def serve(settings: Settings, loaded: LoadedDecoder) -> None:
    """Serves DecoderService until the process is told to stop."""
    engine = loaded.engine
    server = Server(settings, get_progress=engine.kernels.progress)
    if engine.workers:
        engine.workers.on_failure = server.watchdog.fail
    engine_loop = EngineLoop(engine, server.watchdog, settings.stream_interval_ms / 1000)
    servicer = DecoderServicer(engine_loop, loaded.grammar_compiler)
    decoder_pb2_grpc.add_DecoderServiceServicer_to_server(servicer, server.grpc)
    StageServicer(server, DECODER, loaded.family.fingerprint, settings, engine.counters).add_to_server()
    publish_scheduler_metrics(engine.scheduler, engine_loop.count_in_state)
    await server.run([decoder_pb2.DESCRIPTOR, stage_pb2.DESCRIPTOR], lambda: True)
