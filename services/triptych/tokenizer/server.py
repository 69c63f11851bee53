"""Assembles the tokenizer's gRPC server from its servicers and its pools of replicas."""

import asyncio

from triptych.core.settings import DECODER, ENCODER, TOKENIZER, Settings
from triptych.rpc.server import Server
from triptych.rpc.stage import StageServicer
from triptych.tokenizer.input_processor import InputProcessor
from triptych.tokenizer.pooling_requests import PoolingRequests
from triptych.tokenizer.readiness import Readiness
from triptych.tokenizer.request_stats import request_stats
from triptych.tokenizer.served_model import ServedModel
from triptych.tokenizer.servicer import InferenceServicer, TokenizerServicer
from triptych.tokenizer.stages.pipeline import Pipeline
from triptych.tokenizer.stages.replica_pool import ReplicaPool
from triptych.v1 import inference_pb2, inference_pb2_grpc, tokenizer_pb2, tokenizer_pb2_grpc


async def run_server(settings: Settings, model: ServedModel) -> None:
    """Serves the public gRPC API until the server stops or the warm-up request fails."""
    server = Server(settings, public=True)

    def has_requests() -> bool:
        return bool(server.admission.num_requests)

    pipeline = Pipeline(
        encoders=ReplicaPool(ENCODER, settings.encoder_address, model.revision, settings, has_requests),
        decoders=ReplicaPool(DECODER, settings.decoder_address, model.revision, settings, has_requests),
    )
    input_processor = InputProcessor(model, settings)
    pooling = PoolingRequests(model, settings, input_processor, pipeline)
    readiness = Readiness(model, input_processor, pipeline, pooling)

    StageServicer(server, TOKENIZER, model.revision, settings, dict).add_to_server()
    inference_servicer = InferenceServicer(model, input_processor, pipeline, pooling, settings.grpc_port)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(inference_servicer, server.grpc)
    tokenizer_servicer = TokenizerServicer(model, input_processor)
    tokenizer_pb2_grpc.add_TokenizerServiceServicer_to_server(tokenizer_servicer, server.grpc)

    descriptors = [inference_pb2.DESCRIPTOR, tokenizer_pb2.DESCRIPTOR]
    tasks = [
        asyncio.create_task(server.run(descriptors, readiness.is_ready)),
        asyncio.create_task(readiness.watch()),
    ]
    request_stats.publish_metrics()
    if not settings.disable_log_stats:
        decoders = pipeline.decoders.replicas
        tasks.append(
            asyncio.create_task(
                request_stats.log_stats(lambda: [each.status.counters for each in decoders.usable()])
            )
        )
    await next(asyncio.as_completed(tasks))
