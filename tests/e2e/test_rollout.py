"""A rolling upgrade, in which the services of a new revision of the weights replace those of the old one."""

import contextlib
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from safetensors.torch import load_file, save_file

from support import image_files
from support.chat_api import chat, image_part, join_deltas, user
from support.processes import Pods, eventually, suspended

pytestmark = pytest.mark.slow


@pytest.fixture
def new_revision(tiny_idefics3, tmp_path):
    """A copy of the tiny Idefics3 that gives other answers."""
    folder = shutil.copytree(tiny_idefics3, tmp_path / "new")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = -tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def revisions(tiny_idefics3, new_revision):
    """The old and the new pods, none started. As behind Kubernetes Services, each sees the stages of both."""
    # A trace collector that accepts and never answers must neither slow a request nor hold up an exit.
    with socket.create_server(("127.0.0.1", 0)) as silent_collector:
        tracing = f"--otlp-traces-endpoint=127.0.0.1:{silent_collector.getsockname()[1]}"
        flags = {service: [tracing] for service in ("gateway", "tokenizer", "encoder", "decoder")}
        with Pods(tiny_idefics3, **flags) as old, Pods(new_revision, **flags) as new:
            # Both hold the same lists of flags, so they see what is added here.
            flags["gateway"] += ["--tokenizer-address", new.address, "--drain-timeout", 1]
            for pods in (old, new):
                for stage in ("encoder", "decoder"):
                    flags["tokenizer"].append(f"--{stage}-address=localhost:{pods.ports[stage]}")
            yield old, new


@contextlib.contextmanager
def background_load(server):
    """Sends one request over and over from three threads, and yields the count of each distinct answer."""
    answers = Counter()
    done = threading.Event()
    messages = [user(image_part(image_files.noise(0)), "Hello")]

    def send_until_done():
        while not done.wait(0.2):
            # A new salt misses the prefix cache, so that the request needs the encoder too.
            extra_body = {"cache_salt": str(answers.total())}
            answer = join_deltas(
                chat(server, messages=messages, max_tokens=200, stream=True, extra_body=extra_body)
            )
            answers[answer] += 1

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(send_until_done) for _ in range(3)]
        try:
            yield answers
        finally:
            done.set()
    for client in clients:
        client.result()


def is_encoder_in_use(pods):
    return pods.grpc_health("encoder", service="in-use") == "SERVING"


def test_rolling_upgrade_under_load_fails_no_request(revisions):
    old, new = revisions
    old.start("gateway", "tokenizer", "encoder", "decoder")
    old.commands["tokenizer"].wait_for("serving on")
    eventually(lambda: old.openai.models.list().data)

    with background_load(old) as answers:
        new.start("encoder", "tokenizer")
        old.commands["tokenizer"].wait_for("has the revision")
        new.commands["tokenizer"].wait_for("has the revision")
        # These probes make a Deployment keep the old encoder, however late the new decoder is.
        assert is_encoder_in_use(old)
        assert not is_encoder_in_use(new)

        # Even after SIGTERM, the old stages stay while they are needed.
        old.commands["encoder"].process.terminate()
        old.commands["decoder"].process.terminate()
        new.start("decoder")
        eventually(lambda: is_encoder_in_use(new), 120)
        assert old.commands["encoder"].process.wait(60) == 0
        assert old.commands["decoder"].process.wait(60) == 0

        old.commands["tokenizer"].process.terminate()
        assert old.commands["tokenizer"].process.wait(30) == 0
        eventually(lambda: len(answers) > 1)
    # An answer that mixed the two revisions would be a third one.
    assert len(answers) == 2
    assert old.is_healthy()

    # The gateway goes last. A stream that cannot finish in time is told why it ends.
    chunks = chat(old, stream=True, max_tokens=400, n=8, extra_body={"ignore_eos": True})
    with suspended(new.commands["decoder"].process):
        old.commands["gateway"].process.terminate()
        with pytest.raises(openai.APIError, match="outlasted --drain-timeout"):
            list(chunks)
