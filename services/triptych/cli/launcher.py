"""`triptych serve`: checks what it can, then runs the very commands that pods run, as children."""

import contextlib
import http.client
import logging
import signal
import tempfile
import time
from collections import Counter
from dataclasses import replace
from typing import NoReturn

from triptych.cli.children import Child, stop_all
from triptych.core.errors import StartupError
from triptych.core.machine import require_memory
from triptych.core.ports import join_address, listen, reachable_host
from triptych.core.settings import DECODER, ENCODER, GATEWAY, TOKENIZER, Settings
from triptych.core.sizes import MIB
from triptych.models.family import Family
from triptych.models.footprint import decoder_footprint, encoder_footprint
from triptych.models.registry import open_family

logger = logging.getLogger(__name__)

_PROCESS_BYTES = 300 * MIB
"""A stage's Python and libraries."""
_MAX_SOCKET_FOLDER = 60
"""A Unix socket's whole path may have about a hundred bytes."""
_POLL_SECONDS = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def launch(server: Settings, models: list[Settings]) -> None:
    """Returns when it is told to stop."""
    models = [replace(model, grpc_port=server.grpc_port + index) for index, model in enumerate(models)]
    for number in _STOP_SIGNALS:
        # Under nohup, a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    children: list[Child] = []
    short_enough = len(tempfile.gettempdir()) < _MAX_SOCKET_FOLDER
    with tempfile.TemporaryDirectory(prefix="triptych-", dir=None if short_enough else "/tmp") as sockets:
        try:
            families = _check(server, models)
            logger.info("starting the services")
            for index, (model, family) in enumerate(zip(models, families, strict=True)):
                sharing = replace(model, shared_cores_file=f"{sockets}/cores")
                _start_stages(sharing, family, f"{sockets}/{index}", children)
            addresses = tuple(join_address(reachable_host(server.host), model.grpc_port) for model in models)
            children.append(Child(GATEWAY, replace(server, tokenizer_address=addresses), "the gateway"))
            _supervise(server, models, children)
        except KeyboardInterrupt:
            logger.info("stopping")
        finally:
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            stop_all(children)


def _check(server: Settings, models: list[Settings]) -> list[Family]:
    for name, count in Counter(name for model in models for name in set(model.model_names)).items():
        if count > 1:
            raise StartupError(f"{count} models are named {name}; give each a served-model-name in --config")
    with contextlib.ExitStack() as ports:
        ports.enter_context(listen(server.host, server.port, "--port"))
        for model in models:
            ports.enter_context(listen(server.host, model.grpc_port, "--grpc-port"))
    families = []
    needs: Counter[str] = Counter()
    for model in models:
        logger.info("finding %s", model.model)
        families.append(family := open_family(model.model, model.revision))
        needs.update(decoder_footprint(family, model) | encoder_footprint(family, model))
        needs["the processes"] += _PROCESS_BYTES * (3 if family.media else 2)
    require_memory(needs)
    return families


def _start_stages(model: Settings, family: Family, socket_prefix: str, children: list[Child]) -> None:
    # Given the folder, the stages need no network, and cannot find different revisions.
    stage = replace(
        model, model=str(family.checkpoint.folder), revision=None, served_model_name=model.model_names
    )
    paths = {name: f"{socket_prefix}-{name}" for name in ((ENCODER, DECODER) if family.media else (DECODER,))}
    tokenizer = replace(
        stage,
        encoder_address=f"unix:{paths[ENCODER]}" if family.media else None,
        decoder_address=f"unix:{paths[DECODER]}",
    )
    children.append(Child(TOKENIZER, tokenizer, f"the tokenizer of {model.model}"))
    for name, path in paths.items():
        children.append(Child(name, replace(stage, uds=path), f"the {name} of {model.model}"))


def _supervise(server: Settings, models: list[Settings], children: list[Child]) -> NoReturn:
    ready = False
    while True:
        for child in children:
            child.require_alive()
        if not ready and (ready := _is_healthy(server)):
            ports = ", ".join(
                f"{join_address(server.host, each.grpc_port)} ({each.model_names[0]})" for each in models
            )
            print(
                f"Ready: OpenAI API at http://{join_address(server.host, server.port)}/v1, gRPC at {ports}",
                flush=True,
            )
        time.sleep(_POLL_SECONDS)


def _is_healthy(server: Settings) -> bool:
    connection = http.client.HTTPConnection(reachable_host(server.host), server.port, timeout=1)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
