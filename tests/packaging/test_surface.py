"""The public surface as a list of facts, none of which may go or change. As a program, it adds to them."""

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
from triptych.gateway.app import make_api
from triptych.gateway.backends import Backends
from triptych.gateway.metrics import Scraper
from triptych.v1 import content_pb2, inference_pb2, tokenizer_pb2, transcription_pb2

ROOT, RECORD = Path(__file__).parents[2], Path(__file__).with_name("surface.txt")
PROSE = ("description", "summary", "title", "operationId")
EVENT = r"(session|transcript|transcription|conversation|input_audio_buffer|)(\.[a-z_]+)+"


def nodes(*folders):
    for folder in folders:
        for file in (ROOT / folder).rglob("*.py"):
            yield from ast.walk(ast.parse(file.read_text()))


def leaves(value, path=""):
    """A list's items have no order, so more may be added. What is required is one fact, so none may."""
    if isinstance(value, dict) and value:
        for key, each in value.items():
            if not (key in PROSE and isinstance(each, str)):
                yield from leaves(each, f"{path}/{key}")
        if "properties" in value and "required" not in value:
            yield f"{path}/required = []"
    elif isinstance(value, list) and value and not path.endswith("/required"):
        for each in value:
            yield from leaves(each, path)
    else:
        yield f"{path} = {json.dumps(value)}"


def protos():
    for module in (content_pb2, inference_pb2, tokenizer_pb2, transcription_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        parts = [(each, each.field) for each in file.message_type]
        parts += [(each, each.value) for each in file.enum_type] + [
            (each, each.method) for each in file.service
        ]
        for owner, members in parts:
            yield from (f"{file.name} {owner.name} {' '.join(str(each).split())}" for each in members)


def routes():
    settings = Settings(tokenizer_address=("127.0.0.1:1",))
    api = make_api(Backends(settings), Scraper(settings), settings)
    yield from (f"route {each.path}" for each in api.routes if hasattr(each, "path"))
    for node in nodes("services/triptych/gateway/speech"):
        if isinstance(node, ast.Constant) and re.fullmatch(EVENT, str(node.value)):
            yield f"event {node.value}"
    document = api.openapi()
    yield from leaves(document["paths"])
    yield from leaves(document["components"]["schemas"])


def flags():
    for name, declared in DECLARATIONS.items():
        yield f"setting {name} = {as_text(getattr(DEFAULTS, name))}"
        for example in ("512MiB", "0.5", "0", "{}"):
            with contextlib.suppress(ValueError, TypeError):
                declared.parse(example)
                yield f"setting {name} takes {example}"
        yield from (f"setting {name} takes {each}" for each in getattr(declared.parse, "choices", ()))
    for name, command in main.commands.items():
        for each in command.params:
            spellings = " ".join(each.opts + each.secondary_opts)
            default = each.default if isinstance(each.default, str | int | float) else None
            traits = {
                "default": default,
                "variable": each.envvar,
                "many": each.multiple,
                "required": each.required,
            }
            kept = {key: value for key, value in traits.items() if value is not None and value is not False}
            yield f"{name} {spellings} {json.dumps(kept)}"
            if isinstance(each.type, click.Choice):
                yield from (f"{name} {spellings} takes {choice}" for choice in each.type.choices)


def client():
    def signature(name, function):
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            how = place if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
            yield f"{name}({how}: {each.name}{'' if each.default is each.empty else f' = {each.default!r}'})"

    for name in triptych.client.__all__:
        offered = getattr(triptych.client, name)
        if inspect.isfunction(offered):
            yield from signature(name, offered)
        elif dataclasses.is_dataclass(offered) or issubclass(offered, dict):
            for field, kind in offered.__annotations__.items():
                yield f"{name}.{field}"
                yield from (
                    f"{name}.{field} takes {each}"
                    for each in re.findall(r"'(\w+)'", str(kind).partition("Literal")[2])
                )
        else:
            for method, function in inspect.getmembers(offered, inspect.isfunction):
                if not re.match("_[a-z]", method):
                    yield from signature(f"{name}.{method}", function)


def metrics():
    """Each one's kind and labels, from the call that declares it."""
    for call in nodes("services", "shared"):
        name = getattr(call.args[0], "value", None) if isinstance(call, ast.Call) and call.args else None
        if isinstance(name, str) and re.fullmatch(r"(vllm:|triptych_|gen_ai_server_)\w+", name):
            yield f"{name} is a {ast.unparse(call.func).split('.')[-1].lower()}"
            labels = [each.arg for each in call.keywords if each.arg and each.arg != "buckets"]
            listed = [each for part in call.args if isinstance(part, ast.List) for each in part.elts]
            labels += [each.value for each in listed if isinstance(each, ast.Constant)]
            yield from (f"{name} has the label {label}" for label in labels)


def chart():
    yield from leaves(json.loads((ROOT / "helm/triptych/values.schema.json").read_text()))
    yield from leaves(yaml.safe_load((ROOT / "helm/triptych/values.yaml").read_text()), "default")


PARTS = protos, routes, flags, client, metrics, chart


def facts(part):
    return {f"{part.__name__}: {each}" for each in part()}


@pytest.mark.parametrize("part", PARTS)
def test_nothing_recorded_has_gone_or_changed_and_all_is_recorded(part):
    recorded = {line for line in RECORD.read_text().splitlines() if line.startswith(f"{part.__name__}: ")}
    assert sorted(recorded - facts(part)) == [], "programs depend on these"
    assert sorted(facts(part) - recorded) == [], "if these are to stay for good, run make record-surface"


if __name__ == "__main__":
    lines = set(RECORD.read_text().splitlines()).union(*map(facts, PARTS))
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
