"""Starts a decoder."""

from triptych.core.settings import DECODER, Settings
from triptych.decoder.engine import Engine
from triptych.decoder.execution.grammar import GrammarCompiler
from triptych.decoder.loading import load_engine
from triptych.decoder.loop import EngineLoop
from triptych.decoder.servicer import DecoderServicer
from triptych.decoder.timeline import publish_metrics
from triptych.internal.v1 import decoder_pb2, decoder_pb2_grpc, stage_pb2
from triptych.models.family import Family
from triptych.models.planning.inspection import open_and_check
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer


def load(settings: Settings) -> tuple[Family, Engine, GrammarCompiler]:
    require_free_port(settings)
    family, settings = open_and_check(settings, DECODER)
    return family, load_engine(family, settings), GrammarCompiler(family)


async def serve(settings: Settings, loaded: tuple[Family, Engine, GrammarCompiler]) -> None:
    family, engine, grammars = loaded
    server = Server(settings)
    if engine.group:
        engine.group.on_failure = server.watchdog.die
    loop = EngineLoop(engine, server.watchdog, settings.stream_interval_ms / 1000)
    decoder_pb2_grpc.add_DecoderServiceServicer_to_server(DecoderServicer(loop, grammars), server.grpc)
    StageServicer(server, DECODER, family.fingerprint, settings, engine.counters).add_to_server()
    publish_metrics(engine)
    await server.run([decoder_pb2.DESCRIPTOR, stage_pb2.DESCRIPTOR], lambda: True)
