"""Calls the gRPC API through its generated stubs, as a service in any language would.

triptych serve cross-encoder/ms-marco-MiniLM-L6-v2
python examples/grpc_rerank.py "Where is the Louvre?" "Bread needs yeast." "The Louvre is in Paris."
"""

import argparse
import sys

import grpc

from triptych.v1.inference_pb2_grpc import InferenceServiceStub
from triptych.v1.pooling_pb2 import PoolingInput, ScoreRequest

parser = argparse.ArgumentParser(description="Orders documents by their relevance to a query.")
parser.add_argument("query")
parser.add_argument("documents", nargs="+")
parser.add_argument("--address", default="127.0.0.1:50051")
arguments = parser.parse_args()

request = ScoreRequest(
    queries=[PoolingInput(text=arguments.query)],
    documents=[PoolingInput(text=document) for document in arguments.documents],
)
with grpc.insecure_channel(arguments.address) as channel:
    try:
        response = InferenceServiceStub(channel).Score(request, timeout=60)
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
for score, document in sorted(zip(response.scores, arguments.documents, strict=True), reverse=True):
    print(f"{score:.2f} {document}")
