"""The tokenizer service's entry points: `load`, then `serve`."""

import asyncio
import logging

import torch

from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.core.tls import Certificate
from triptych.models.registry import open_family
from triptych.rpc.server import Server, require_free_port
from triptych.rpc.stage import StageServicer
from triptych.tokenizer.input_processor import InputProcessor
from triptych.tokenizer.readiness import Readiness
from triptych.tokenizer.served_model import ServedModel, load_served_model
from triptych.tokenizer.servicer import InferenceServicer, TokenizerServicer
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.stages.replica_pool import ReplicaPool
from triptych.v1 import inference_pb2, inference_pb2_grpc, tokenizer_pb2, tokenizer_pb2_grpc

logger = logging.getLogger(__name__)


def load(settings: Settings) -> ServedModel:
    """Checks the port and the TLS certificate, which is quick, and then loads the model's tokenizer side."""
    require_free_port(settings, public=True)
    Certificate.from_settings(settings)
    family = open_family(settings, weights=False)
    logger.info("loading the tokenizer and the preprocessor")
    if (settings.max_model_len or 0) > family.context_length:
        logger.warning("--max-model-len is past this model's limit, so %d applies", family.context_length)
    # Requests are prepared concurrently, each on one thread.
    torch.set_num_threads(1)
    return load_served_model(family, settings)


async def serve(settings: Settings, model: ServedModel) -> None:
    """Serves the public gRPC API until the server stops or the warm-up request fails."""
    server = Server(settings, public=True)

    def has_requests() -> bool:
        return bool(server.admission.num_requests)

    pipeline = Pipeline(
        encoders=ReplicaPool(ENCODER, settings.encoder_address, model.revision, settings, has_requests),
        decoders=ReplicaPool(DECODER, settings.decoder_address, model.revision, settings, has_requests),
    )
    input_processor = InputProcessor(model, settings)
    readiness = Readiness(model, input_processor, pipeline)

    StageServicer(server, TOKENIZER, model.revision, settings, dict).add_to_server()
    inference_servicer = InferenceServicer(model, input_processor, pipeline)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(inference_servicer, server.grpc)
    tokenizer_servicer = TokenizerServicer(model, input_processor)
    tokenizer_pb2_grpc.add_TokenizerServiceServicer_to_server(tokenizer_servicer, server.grpc)

    descriptors = [inference_pb2.DESCRIPTOR, tokenizer_pb2.DESCRIPTOR]
    tasks = [
        asyncio.create_task(server.run(descriptors, readiness.is_ready)),
        asyncio.create_task(readiness.watch()),
    ]
    await next(asyncio.as_completed(tasks))
