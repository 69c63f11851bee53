"""The rendered containers as local processes. A loopback address stands for each pod and its Services."""

import base64
import contextlib
import os
import sys
from pathlib import Path

import grpc
import httpx
import openai
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from huggingface_hub import constants

from support import pictures
from support.charts import container, of_kind, render
from support.models import SMOLVLM, WHISPER, folder_of
from support.processes import Command, eventually, image_part, user


def start(objects, spec, host, addresses):
    def local(text):
        for name, address in addresses.items():
            text = text.replace(f"{name}:", f"{address}:")
        return text.replace("0.0.0.0", host)

    mounts = {
        "/models": constants.HF_HOME,
        "/cache": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    }
    # What a Service named triptych gives a pod, unless service links are off.
    variables = {"TRIPTYCH_PORT": "tcp://10.0.0.1:8000", "TRIPTYCH_GRPC_PORT": "tcp://10.0.0.2:50051"}
    for each in spec.get("env", ()):
        if reference := each.get("valueFrom", {}).get("secretKeyRef"):
            each["value"] = base64.b64decode(
                objects["Secret", reference["name"]]["data"][reference["key"]]
            ).decode()
        variables[each["name"]] = mounts.get(each["value"], each["value"])
    program, *arguments = *spec["command"], *map(local, spec["args"])
    return Command(*arguments, program=Path(sys.executable).with_name(program), env=variables)


def passes(probe, host):
    with contextlib.suppress(grpc.RpcError, httpx.TransportError):
        if asked := probe.get("httpGet"):
            return httpx.get(f"http://{host}:{asked['port']}{asked['path']}").is_success
        with grpc.insecure_channel(f"{host}:{probe['grpc']['port']}") as channel:
            request = HealthCheckRequest(service=probe["grpc"].get("service"))
            return HealthStub(channel).Check(request, timeout=5).status == HealthCheckResponse.SERVING
    return False


@pytest.mark.timeout(900)
def test_the_containers_answer_about_a_picture_and_pass_their_probes_and_helms_test():
    models = [{"name": "smolvlm", "model": SMOLVLM}, {"name": "speech", "model": WHISPER, "onePod": True}]
    objects = render({"models": models, "apiKey": {"value": "secret"}})
    for each in models:
        folder_of(each["model"])
    deployments = of_kind(objects, "Deployment")
    hosts = {name: f"127.{os.getpid() % 200 + 1}.0.{index}" for index, name in enumerate(deployments, 1)}
    addresses = {
        service: hosts[name]
        for service, it in of_kind(objects, "Service").items()
        for name, deployment in deployments.items()
        if it["spec"]["selector"] == deployment["spec"]["selector"]["matchLabels"]
    }
    with contextlib.ExitStack() as pods:
        specs = {hosts[name]: container(each) for name, each in deployments.items()}
        running = [pods.enter_context(start(objects, spec, host, addresses)) for host, spec in specs.items()]

        def all_pass():
            assert [each.output for each in running if each.process.poll() is not None] == []
            probes = ("startupProbe", "readinessProbe", "livenessProbe")
            return all(passes(spec[probe], host) for host, spec in specs.items() for probe in probes)

        eventually(all_pass, 300)
        url = f"http://{addresses['triptych']}:8000"
        eventually(lambda: httpx.get(f"{url}/health").is_success)
        question = user(image_part(pictures.circle("red")), "What colour is the circle?")
        answer = openai.OpenAI(base_url=f"{url}/v1", api_key="secret").chat.completions.create(
            model=SMOLVLM, messages=[question], temperature=0, max_tokens=12
        )
        assert "red" in answer.choices[0].message.content.lower()
        for host, spec in specs.items():
            assert (
                "triptych_requests_in_flight"
                in httpx.get(f"http://{host}:{spec['ports'][0]['containerPort']}/metrics").text
            )

        with start(objects, objects["Pod", "triptych-test"]["spec"]["containers"][0], "", addresses) as test:
            assert test.process.wait(300) == 0, test.output
            assert test.output.count("answers over gRPC and REST") == 2
