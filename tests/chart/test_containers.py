"""Runs the chart's containers as local processes. Each pod has a loopback address, as do its Services."""

import base64
import contextlib
import os
import sys
from pathlib import Path

import grpc
import httpx
import openai
import pytest
from huggingface_hub import constants

from support import image_files
from support.charts import container, of_kind, render
from support.chat_api import image_part, user
from support.models import MINILM, SMOLVLM, WHISPER, folder_of
from support.processes import Command, eventually, grpc_health

pytestmark = pytest.mark.slow

SERVICE_LINKS = {"TRIPTYCH_PORT": "tcp://10.0.0.1:8000", "TRIPTYCH_GRPC_PORT": "tcp://10.0.0.2:50051"}
"""The variables that Kubernetes gives a pod for a Service named triptych, unless service links are off."""


class LocalCluster(contextlib.ExitStack):
    """Stands in for Kubernetes: gives each Deployment an address, and runs containers as processes."""

    def __init__(self, objects):
        super().__init__()
        self._objects = objects
        self._commands = []
        self.containers = {}
        """The container spec of each Deployment, keyed by the address of its pod."""
        self.service_hosts = {}
        """The address of the pod that each Service selects, keyed by the Service's name."""
        for index, deployment in enumerate(of_kind(objects, "Deployment").values(), start=1):
            host = f"127.{os.getpid() % 200 + 1}.0.{index}"
            self.containers[host] = container(deployment)
            for name, service in of_kind(objects, "Service").items():
                if service["spec"]["selector"] == deployment["spec"]["selector"]["matchLabels"]:
                    self.service_hosts[name] = host

    def start_deployments(self):
        for host, spec in self.containers.items():
            self._commands.append(self.start_container(spec, host))

    def start_container(self, spec, host=""):
        arguments = [self._with_local_addresses(argument, host) for argument in spec["args"]]
        program, *leading_arguments = spec["command"]
        program_path = Path(sys.executable).with_name(program)
        command = Command(*leading_arguments, *arguments, program=program_path, env=self._environment(spec))
        return self.enter_context(command)

    def passes_all_probes(self):
        for command in self._commands:
            assert command.is_running, command.output
        for host, spec in self.containers.items():
            for probe_name in ("startupProbe", "readinessProbe", "livenessProbe"):
                if not passes_probe(spec[probe_name], host):
                    return False
        return True

    def _with_local_addresses(self, argument, host):
        for name, service_host in self.service_hosts.items():
            argument = argument.replace(f"{name}:", f"{service_host}:")
        return argument.replace("0.0.0.0", host)

    def _environment(self, spec):
        # This machine's caches stand in for the volumes, so that nothing is downloaded or compiled again.
        mounts = {
            "/models": constants.HF_HOME,
            "/cache": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        }
        variables = dict(SERVICE_LINKS)
        for variable in spec.get("env", ()):
            if "valueFrom" in variable:
                reference = variable["valueFrom"]["secretKeyRef"]
                secret = self._objects["Secret", reference["name"]]
                value = base64.b64decode(secret["data"][reference["key"]]).decode()
            else:
                value = mounts.get(variable["value"], variable["value"])
            variables[variable["name"]] = value
        return variables


def passes_probe(probe, host):
    try:
        if "httpGet" in probe:
            target = probe["httpGet"]
            return httpx.get(f"http://{host}:{target['port']}{target['path']}").is_success
        target = probe["grpc"]
        return grpc_health(f"{host}:{target['port']}", target.get("service", "")) == "SERVING"
    except (grpc.RpcError, httpx.TransportError):
        return False


@pytest.mark.timeout(900)
def test_containers_pass_their_probes_answer_about_an_image_and_pass_helm_test():
    models = [{"name": "smolvlm", "model": SMOLVLM}, {"name": "speech", "model": WHISPER, "onePod": True}]
    models.append({"name": "search", "model": MINILM, "encoderOnly": True})
    objects = render({"models": models, "apiKey": {"value": "secret"}})
    # The models are downloaded first, so that the time does not count against the probes.
    for model in models:
        folder_of(model["model"])

    with LocalCluster(objects) as cluster:
        cluster.start_deployments()
        eventually(cluster.passes_all_probes, 300)
        url = f"http://{cluster.service_hosts['triptych']}:8000"
        eventually(lambda: httpx.get(f"{url}/health").is_success)

        client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret")
        messages = [user(image_part(image_files.circle("red")), "What colour is the circle?")]
        completion = client.chat.completions.create(
            model=SMOLVLM, messages=messages, temperature=0, max_tokens=12
        )
        assert "red" in completion.choices[0].message.content.lower()

        for host, spec in cluster.containers.items():
            metrics_port = spec["ports"][0]["containerPort"]
            assert "triptych_requests_in_flight" in httpx.get(f"http://{host}:{metrics_port}/metrics").text

        helm_test = cluster.start_container(objects["Pod", "triptych-test"]["spec"]["containers"][0])
        assert helm_test.process.wait(300) == 0, helm_test.output
        assert helm_test.output.count("answers over gRPC and REST") == 3
