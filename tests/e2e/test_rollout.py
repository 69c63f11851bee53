"""Services that run apart, while one revision takes over from another."""

import contextlib
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from safetensors.torch import load_file, save_file

from support import pictures
from support.processes import Pods, eventually, image_part, user


def is_in_use(pods, stage):
    with pods.channel(stage) as channel:
        answer = HealthStub(channel).Check(HealthCheckRequest(service="in-use"), timeout=5)
    return answer.status == HealthCheckResponse.SERVING


def test_a_rolling_change_of_revision_under_load_fails_no_request(tiny_idefics3, tmp_path):
    folder = shutil.copytree(tiny_idefics3, tmp_path / "new")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["lm_head.weight"]}, folder / "model.safetensors")
    # A collector that accepts and never answers must slow nothing, nor hold up an exit.
    with socket.create_server(("127.0.0.1", 0)) as dead, contextlib.ExitStack() as stack:
        tracing = ["--otlp-traces-endpoint", f"127.0.0.1:{dead.getsockname()[1]}"]
        flags = {service: [*tracing] for service in ("gateway", "tokenizer", "encoder", "decoder")}
        old, new = (stack.enter_context(Pods(each, **flags)) for each in (tiny_idefics3, folder))
        flags["gateway"] += ["--tokenizer-address", new.address, "--drain-timeout", 1]
        flags["tokenizer"] += [
            f"--{stage}-address=localhost:{pods.ports[stage]}"
            for pods in (old, new)
            for stage in ("encoder", "decoder")
        ]
        old.start("gateway", "tokenizer", "encoder", "decoder")
        old.commands["tokenizer"].wait_for("serving on")
        answers, done = Counter(), threading.Event()

        def answer(salt):
            question = [user(image_part(pictures.noise(0)), "Hello")]
            options = {
                "temperature": 0,
                "max_tokens": 200,
                "stream": True,
                "extra_body": {"cache_salt": salt},
            }
            chunks = old.openai.chat.completions.create(model="model", messages=question, **options)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        def load():
            while not done.wait(0.2):
                answers[answer(str(answers.total()))] += 1

        eventually(lambda: len(old.openai.models.list().data))
        with ThreadPoolExecutor(3) as pool:
            users = [pool.submit(load) for _ in range(3)]
            try:
                new.start("encoder", "tokenizer")
                for each in (old, new):
                    each.commands["tokenizer"].wait_for("has the revision")
                # So a Deployment would keep the old encoder, however late the new decoder is.
                assert (is_in_use(old, "encoder"), is_in_use(new, "encoder")) == (True, False)
                # Told to go all the same, the old stages stay while they are needed.
                for stage in ("encoder", "decoder"):
                    old.commands[stage].process.terminate()
                new.start("decoder")
                eventually(lambda: is_in_use(new, "encoder"))
                assert [old.commands[stage].process.wait(60) for stage in ("encoder", "decoder")] == [0, 0]
                old.commands["tokenizer"].process.terminate()
                assert old.commands["tokenizer"].process.wait(30) == 0
                eventually(lambda: len(answers) > 1)
            finally:
                done.set()
        for each in users:
            each.result()
        assert len(answers) == 2
        assert old.is_healthy()

        options = {"stream": True, "max_tokens": 400, "n": 8, "extra_body": {"ignore_eos": True}}
        chunks = old.openai.chat.completions.create(model="model", messages=[user("Hello")], **options)
        new.commands["decoder"].process.suspend()
        stack.callback(new.commands["decoder"].process.resume)
        old.commands["gateway"].process.terminate()
        with pytest.raises(openai.APIError, match="outlasted --drain-timeout"):
            list(chunks)
