"""The public surface as a list of facts, none of which may go or change. As a program, it adds to them."""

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
PROSE = ("description", "summary", "title")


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
    document = api.openapi()
    yield from leaves(document["paths"])
    yield from leaves(document["components"]["schemas"])


def flags():
    for name, declared in DECLARATIONS.items():
        yield f"setting {name} = {as_text(getattr(DEFAULTS, name))}"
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
            yield f"{name} {spellings} {json.dumps({key: value for key, value in traits.items() if value})}"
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
            yield from (f"{name}.{field}" for field in offered.__annotations__)
        else:
            for method, function in inspect.getmembers(offered, inspect.isfunction):
                if not re.match("_[a-z]", method):
                    yield from signature(f"{name}.{method}", function)


def metrics():
    source = "".join(
        each.read_text() for root in ("services", "shared") for each in (ROOT / root).rglob("*.py")
    )
    return re.findall(r'"((?:vllm:|triptych_|gen_ai_server_)\w+)"', source)


def chart():
    yield from leaves(json.loads((ROOT / "helm/triptych/values.schema.json").read_text()))
    for name in yaml.safe_load((ROOT / "helm/triptych/values.yaml").read_text()):
        yield f"value {name}"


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
