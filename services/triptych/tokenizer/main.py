"""Starts a tokenizer."""

import asyncio
import logging

import torch

from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.core.tls import Certificate
from triptych.models.registry import open_family
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer
from triptych.tokenizer.intake import Intake
from triptych.tokenizer.loading import load_served_model
from triptych.tokenizer.media.fetcher import Fetcher
from triptych.tokenizer.readiness import Readiness
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.servicer import InferenceServicer, TokenizerServicer
from triptych.tokenizer.stages.peers import Peers
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.v1 import inference_pb2, inference_pb2_grpc, tokenizer_pb2, tokenizer_pb2_grpc

logger = logging.getLogger(__name__)


def load(settings: Settings) -> ServedModel:
    require_free_port(settings, public=True)
    Certificate.of(settings)
    family = open_family(settings, weights=False)
    logger.info("loading the tokenizer and the preprocessor")
    if (settings.max_model_len or 0) > family.context_length:
        logger.warning("--max-model-len is past this model's limit, so %d applies", family.context_length)
    # Requests are prepared side by side, each on one thread.
    torch.set_num_threads(1)
    return load_served_model(family, settings)


async def serve(settings: Settings, model: ServedModel) -> None:
    server = Server(settings, public=True)
    pipeline = Pipeline(
        *(
            Peers(stage, names, model.revision, settings, lambda: bool(server.admission.requests))
            for stage, names in ((ENCODER, settings.encoder_address), (DECODER, settings.decoder_address))
        )
    )
    readiness = Readiness(model, pipeline)
    StageServicer(server, TOKENIZER, model.revision, settings, dict).add_to_server()
    intake = Intake(model, Fetcher(settings), settings)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(
        InferenceServicer(model, intake, pipeline), server.grpc
    )
    tokenizer_pb2_grpc.add_TokenizerServiceServicer_to_server(TokenizerServicer(model, intake), server.grpc)
    running = server.run([inference_pb2.DESCRIPTOR, tokenizer_pb2.DESCRIPTOR], readiness)
    tasks = [asyncio.create_task(running), asyncio.create_task(readiness.watch())]
    await next(asyncio.as_completed(tasks))
