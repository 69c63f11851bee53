"""Helpers that run helm on the chart and look into the Kubernetes objects that it renders."""

import json
import subprocess
from pathlib import Path

import yaml

from support.programs import require_program

CHART = Path(__file__).parents[2] / "helm/triptych"


def helm(*arguments, values=None):
    """Runs helm and returns its output. Raises ValueError with helm's message if it fails."""
    command = [require_program("helm"), *map(str, arguments)]
    if values:
        command += ["--values", "-"]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)
    if result.returncode:
        raise ValueError(result.stderr)
    return result.stdout + result.stderr


def example_values(name):
    """Returns the values in one of the chart's example files."""
    return yaml.safe_load((CHART / f"examples/{name}.yaml").read_text())


def parse_manifests(text):
    """Returns the Kubernetes objects in a YAML stream, without its empty documents."""
    return [manifest for manifest in yaml.safe_load_all(text) if manifest]


def render(values=None, release="triptych"):
    """Returns the chart's Kubernetes objects, keyed by (kind, name)."""
    manifests = parse_manifests(helm("template", release, CHART, values=values))
    objects = {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}
    assert len(objects) == len(manifests)
    return objects


def of_kind(objects, kind):
    """Returns the rendered objects of one kind, keyed by name."""
    return {name: manifest for (_, name), manifest in objects.items() if manifest["kind"] == kind}


def container(deployment):
    """Returns the spec of a Deployment's only container."""
    return deployment["spec"]["template"]["spec"]["containers"][0]
