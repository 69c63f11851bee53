"""A real OTLP receiver on loopback."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        """(service name, span)"""
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def Export(self, request, context):
        for group in request.resource_spans:
            [name] = [
                each.value.string_value for each in group.resource.attributes if each.key == "service.name"
            ]
            self.spans += [(name, span) for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def whole_trace(self, root_name):
        """The spans of the newest trace with such a root, once all four services' have come."""
        spans = list(self.spans)
        roots = [span for _, span in spans if span.name == root_name]
        trace = [(name, span) for name, span in spans if roots and span.trace_id == roots[-1].trace_id]
        return trace if sum(span.kind == span.SPAN_KIND_SERVER for _, span in trace) == 4 else None

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0)
