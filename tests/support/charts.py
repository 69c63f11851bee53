"""The Helm chart, rendered."""

import json
import subprocess
from pathlib import Path

import yaml

from support.programs import require_program

CHART = Path(__file__).parents[2] / "helm/triptych"


def helm(*arguments, values=None):
    extra = ["--values", "-"] if values else []
    command = [require_program("helm"), *map(str, arguments), *extra]
    run = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)
    if run.returncode:
        raise ValueError(run.stderr)
    return run.stdout + run.stderr


def example(name):
    return yaml.safe_load((CHART / f"examples/{name}.yaml").read_text())


def render(values=None, release="triptych"):
    """By kind and name."""
    objects = list(filter(None, yaml.safe_load_all(helm("template", release, CHART, values=values))))
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert len(by_name) == len(objects)
    return by_name


def of_kind(objects, kind):
    return {name: each for (its_kind, name), each in objects.items() if its_kind == kind}


def container(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]
