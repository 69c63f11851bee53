"""A real OTLP trace collector on the loopback interface."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from support.processes import eventually

EXPORT_PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
"""Environment variables that make a service export its spans every 50 ms instead of every 5 s."""


def traceparent(trace_id):
    """Returns the HTTP header that makes a request part of the trace with this hexadecimal id."""
    parent_span_id = "cd" * 8
    return {"traceparent": f"00-{trace_id}-{parent_span_id}-01"}


def attributes_of(span):
    """Returns a span's attributes as a dict of plain values."""
    attributes = {}
    for attribute in span.attributes:
        attributes[attribute.key] = getattr(attribute.value, attribute.value.WhichOneof("value"))
    return attributes


class TraceCollector(trace_service_pb2_grpc.TraceServiceServicer):
    """A gRPC server that keeps every span exported to it while the block runs."""

    def __init__(self):
        self.spans = []
        self.service_names = {}
        """The name of the service that exported each span, by span id."""
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0)

    def Export(self, request, context):
        for resource_spans in request.resource_spans:
            service_name = attributes_of(resource_spans.resource)["service.name"]
            for scope_spans in resource_spans.scope_spans:
                for span in scope_spans.spans:
                    self.service_names[span.span_id] = service_name
                    self.spans.append(span)
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Returns the spans that have arrived of the trace with this hexadecimal id."""
        return [span for span in self.spans if span.trace_id.hex() == trace_id]

    def wait_for_spans(self, trace_id, names):
        """Waits until a trace has a span of each of these names, and returns all of its spans."""
        eventually(lambda: set(names) <= {span.name for span in self.trace(trace_id)})
        return self.trace(trace_id)

    def wait_for_all_services(self, trace_id):
        """Waits until a trace has the server spans of all four services, and returns those four."""

        def server_spans():
            return [span for span in self.trace(trace_id) if span.kind == span.SPAN_KIND_SERVER]

        eventually(lambda: len(server_spans()) == 4)
        return server_spans()
