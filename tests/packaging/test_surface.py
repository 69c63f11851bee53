"""Checks the public surface against surface.txt, a list of facts of which none may be removed or changed.

Run as a program (`make record-surface`), it adds the new facts to that file.
"""

import ast
import contextlib
import dataclasses
import inspect
import json
import re
from pathlib import Path

import click
import pytest
import yaml
from google.protobuf import descriptor_pb2

import triptych.client
from triptych.cli.flags import DEFAULTS, as_text
from triptych.cli.main import main
from triptych.core.settings import DECLARATIONS, Settings
from triptych.gateway.app import build_api
from triptych.gateway.metrics import MetricsScraper
from triptych.gateway.remote_models import RemoteModels
from triptych.v1 import content_pb2, inference_pb2, pooling_pb2, timings_pb2, tokenizer_pb2, transcription_pb2

ROOT = Path(__file__).parents[2]
SURFACE_FILE = Path(__file__).with_name("surface.txt")
# Schema keys that only document, so their text may change.
DOCUMENTATION_KEYS = ("description", "summary", "title", "operationId")
# The empty alternative matches the suffix of an f-string, such as ".delta".
EVENT_NAME = r"(session|transcript|transcription|conversation|input_audio_buffer|)(\.[a-z_]+)+"
METRIC_NAME = r"(vllm:|triptych_|gen_ai_server_)\w+"


def ast_nodes(*folders):
    for folder in folders:
        for file in (ROOT / folder).rglob("*.py"):
            yield from ast.walk(ast.parse(file.read_text()))


def flatten(value, path=""):
    """Yields `path = value` for each leaf of a JSON document.

    A list's elements get no index, so more may be added. A `required` list is one fact, so it cannot grow.
    """
    if isinstance(value, dict) and value:
        for key, nested in value.items():
            is_documentation = key in DOCUMENTATION_KEYS and isinstance(nested, str)
            if not is_documentation:
                yield from flatten(nested, f"{path}/{key}")
        if "properties" in value and "required" not in value:
            yield f"{path}/required = []"
    elif isinstance(value, list) and value and not path.endswith("/required"):
        for element in value:
            yield from flatten(element, path)
    else:
        yield f"{path} = {json.dumps(value)}"


def proto_facts():
    for module in (content_pb2, inference_pb2, pooling_pb2, timings_pb2, tokenizer_pb2, transcription_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        definitions = [(message.name, message.field) for message in file.message_type]
        definitions += [(enum.name, enum.value) for enum in file.enum_type]
        definitions += [(service.name, service.method) for service in file.service]
        for name, members in definitions:
            for member in members:
                one_line = " ".join(str(member).split())
                yield f"{file.name} {name} {one_line}"


def route_facts():
    settings = Settings(tokenizer_address=("127.0.0.1:1",))
    api = build_api(RemoteModels(settings), MetricsScraper(settings), settings)
    for route in api.routes:
        if hasattr(route, "path"):
            yield f"route {route.path}"
    # OpenAPI does not describe streamed events, so their names are read from the source.
    for node in ast_nodes("services/triptych/gateway/speech"):
        if isinstance(node, ast.Constant) and re.fullmatch(EVENT_NAME, str(node.value)):
            yield f"event {node.value}"
    document = api.openapi()
    yield from flatten(document["paths"])
    yield from flatten(document["components"]["schemas"])


def flag_facts():
    for name, declaration in DECLARATIONS.items():
        yield from setting_facts(name, declaration)
    for name, command in main.commands.items():
        for param in command.params:
            yield from command_param_facts(name, param)


def setting_facts(name, declaration):
    yield f"setting {name} = {as_text(getattr(DEFAULTS, name))}"
    for example in ("512MiB", "0.5", "0", "{}"):
        with contextlib.suppress(ValueError, TypeError):
            declaration.parse(example)
            yield f"setting {name} takes {example}"
    for choice in getattr(declaration.parse, "choices", ()):
        yield f"setting {name} takes {choice}"


def command_param_facts(command_name, param):
    spellings = " ".join(param.opts + param.secondary_opts)
    traits = {
        "default": param.default if isinstance(param.default, str | int | float) else None,
        "variable": param.envvar,
        "many": param.multiple,
        "required": param.required,
    }
    set_traits = {key: value for key, value in traits.items() if value is not None and value is not False}
    yield f"{command_name} {spellings} {json.dumps(set_traits)}"
    if isinstance(param.type, click.Choice):
        for choice in param.type.choices:
            yield f"{command_name} {spellings} takes {choice}"


def client_facts():
    for name in triptych.client.__all__:
        exported = getattr(triptych.client, name)
        if inspect.isfunction(exported):
            yield from signature_facts(name, exported)
        elif dataclasses.is_dataclass(exported) or issubclass(exported, dict):
            yield from field_facts(name, exported)
        else:
            for method_name, method in inspect.getmembers(exported, inspect.isfunction):
                is_private = re.match("_[a-z]", method_name)
                if not is_private:
                    yield from signature_facts(f"{name}.{method_name}", method)


def signature_facts(name, function):
    for index, param in enumerate(inspect.signature(function).parameters.values()):
        position = index if param.kind == param.POSITIONAL_OR_KEYWORD else param.kind.description
        default = "" if param.default is param.empty else f" = {param.default!r}"
        yield f"{name}({position}: {param.name}{default})"


def field_facts(name, cls):
    for field, annotation in cls.__annotations__.items():
        yield f"{name}.{field}"
        _, _, literal_values = str(annotation).partition("Literal")
        for value in re.findall(r"'(\w+)'", literal_values):
            yield f"{name}.{field} takes {value}"


def metric_facts():
    """Yields each metric's type and labels, read from the call in the source that declares it."""
    for call in ast_nodes("services", "shared"):
        if not (isinstance(call, ast.Call) and call.args):
            continue
        name = getattr(call.args[0], "value", None)
        if not (isinstance(name, str) and re.fullmatch(METRIC_NAME, name)):
            continue
        metric_type = ast.unparse(call.func).split(".")[-1].lower()
        yield f"{name} is a {metric_type}"
        for label in metric_labels(call):
            yield f"{name} has the label {label}"


def metric_labels(call):
    """Yields the labels of a declaration: keywords for our own helpers, a list for prometheus_client."""
    for keyword in call.keywords:
        if keyword.arg and keyword.arg != "buckets":
            yield keyword.arg
    for argument in call.args:
        if isinstance(argument, ast.List):
            yield from (element.value for element in argument.elts if isinstance(element, ast.Constant))


def chart_facts():
    chart = ROOT / "helm/triptych"
    yield from flatten(json.loads((chart / "values.schema.json").read_text()))
    yield from flatten(yaml.safe_load((chart / "values.yaml").read_text()), "default")


SECTIONS = {
    "protos": proto_facts,
    "routes": route_facts,
    "flags": flag_facts,
    "client": client_facts,
    "metrics": metric_facts,
    "chart": chart_facts,
}


def current_lines(section):
    return {f"{section}: {fact}" for fact in SECTIONS[section]()}


@pytest.mark.parametrize("section", SECTIONS)
def test_surface_matches_the_record(section):
    recorded = {line for line in SURFACE_FILE.read_text().splitlines() if line.startswith(f"{section}: ")}
    current = current_lines(section)
    # A flag that had no variable may gain one.
    without_variables = {re.sub(r'\{"variable": \[[^]]*\]\}$', "{}", line) for line in current}
    assert sorted(recorded - current - without_variables) == [], "programs depend on these"
    assert sorted(current - recorded) == [], "if these are to stay for good, run make record-surface"


if __name__ == "__main__":
    lines = set(SURFACE_FILE.read_text().splitlines())
    for section in SECTIONS:
        lines |= current_lines(section)
    SURFACE_FILE.write_text("".join(f"{line}\n" for line in sorted(lines)))
