"""Beside the most costly input that each limit allows, probes and a small picture are answered in time.

It runs the table of benchmarks/isolation.py on tiny models. Times count only as far as the server used the
CPU, so that other work on the machine cannot fail a test. `--max-request-bytes` is lowered, since at its
default the copies of one body take most of a second, and the result would depend on the machine's memory.
"""

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from support import isolation
from support.costly_inputs import ROWS
from triptych.core.settings import Settings
from triptych.core.sizes import MIB
from triptych.gateway.app import build_api
from triptych.gateway.metrics import MetricsScraper
from triptych.gateway.remote_models import RemoteModels
from triptych.internal.v1 import stage_pb2


def rest_endpoints():
    settings = Settings(tokenizer_address=("127.0.0.1:1",))
    api = build_api(RemoteModels(settings), MetricsScraper(settings), settings)
    for path, operations in api.openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in operations)
    # WebSockets and the documentation's own routes are not in the OpenAPI document.
    for route in api.routes:
        if hasattr(route, "path"):
            methods = getattr(route, "methods", {"WebSocket"}) - {"HEAD"}
            yield from (f"{method} {route.path}" for method in methods)


def grpc_methods(channel):
    [response] = ServerReflectionStub(channel).ServerReflectionInfo(
        iter([ServerReflectionRequest(list_services="")])
    )
    names = [service.name for service in response.list_services_response.service]
    services = [descriptor_pool.Default().FindServiceByName(name) for name in names]
    # The tokenizer's port also has this service, which reflection does not list.
    services += stage_pb2.DESCRIPTOR.services_by_name.values()
    for service in services:
        yield from (f"{service.full_name}/{method.name}" for method in service.methods)


def test_every_route_and_grpc_method_has_a_row(pods):
    with grpc.insecure_channel(pods.address) as channel:
        endpoints = {*rest_endpoints(), *grpc_methods(channel)}
    assert {row.endpoint for row in ROWS} == endpoints


@pytest.fixture(scope="module")
def running(tiny_idefics3, tiny_whisper):
    with isolation.serving(
        tiny_idefics3, tiny_whisper, max_request_bytes=48 * MIB, hang_up_seconds=1, discounts_other_load=True
    ) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_costly_input_harms_no_other_request(running, row):
    server, harness = running
    misses = harness.misses(row, harness.measure(row))
    if misses and all(miss.endswith(" s") for miss in misses):
        # A busy machine also inflates CPU time, but only now and then. A stall comes every time.
        misses = harness.misses(row, harness.measure(row))
    assert misses == []
    server.assert_left_clean()
