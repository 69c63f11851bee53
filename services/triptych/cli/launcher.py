"""`triptych serve`: checks what it can, then runs the very commands that pods run, as children."""

import contextlib
import http.client
import logging
import signal
import ssl
import tempfile
import time
from collections import Counter
from dataclasses import replace
from typing import NoReturn

from triptych.cli.children import Child, stop_all
from triptych.cli.flags import flag
from triptych.core.errors import StartupError
from triptych.core.machine import require_memory
from triptych.core.ports import join_address, listen, reachable_host
from triptych.core.settings import DECODER, ENCODER, GATEWAY, TOKENIZER, Settings
from triptych.core.sizes import MIB
from triptych.core.tls import Certificate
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
    models = [_with_own_ports(model, index) for index, model in enumerate(models)]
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
                _start_stages(model, family, sockets, index, children)
            addresses = tuple(f"unix:{sockets}/{index}-{TOKENIZER}" for index in range(len(models)))
            gateway = replace(
                server,
                tokenizer_address=addresses,
                max_concurrent_requests=max(model.max_concurrent_requests for model in models),
            )
            children.append(Child(GATEWAY, gateway, "the gateway", sockets))
            _supervise(server, models, children)
        except KeyboardInterrupt:
            logger.info("stopping")
        finally:
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            stop_all(children)


def _with_own_ports(model: Settings, index: int) -> Settings:
    health_port = model.grpc_health_port and model.grpc_health_port + index
    return replace(model, grpc_port=model.grpc_port + index, grpc_health_port=health_port)


def _check(server: Settings, models: list[Settings]) -> list[Family]:
    for name, count in Counter(name for model in models for name in set(model.model_names)).items():
        if count > 1:
            raise StartupError(f"{count} models are named {name}; give each a served-model-name in --config")
    Certificate.of(server)
    wanted = [(server, "port"), (server, "health_port")]
    wanted += [(model, name) for model in models for name in ("grpc_port", "grpc_health_port")]
    with contextlib.ExitStack() as ports:
        for settings, name in wanted:
            if port := getattr(settings, name):
                ports.enter_context(listen(server.host, port, flag(name)))
    families = []
    needs: Counter[str] = Counter()
    for model in models:
        logger.info("finding %s", model.model)
        families.append(family := open_family(model))
        needs.update(decoder_footprint(family, model) | encoder_footprint(family, model))
        needs["the processes"] += _PROCESS_BYTES * (3 if family.media else 2)
    require_memory(needs)
    return families


def _start_stages(model: Settings, family: Family, sockets: str, index: int, children: list[Child]) -> None:
    paths = {name: f"{sockets}/{index}-{name}" for name in (TOKENIZER, ENCODER, DECODER)}
    # Given the folder, the stages need no network, and cannot find different revisions.
    stage = replace(
        model,
        model=str(family.checkpoint.folder),
        revision=None,
        served_model_name=model.model_names,
        shared_cores_file=f"{sockets}/cores",
        encoder_address=f"unix:{paths[ENCODER]}" if family.media else None,
        decoder_address=f"unix:{paths[DECODER]}",
    )
    for name, path in paths.items():
        if family.media or name != ENCODER:
            children.append(Child(name, replace(stage, uds=path), f"the {name} of {model.model}", sockets))


def _supervise(server: Settings, models: list[Settings], children: list[Child]) -> NoReturn:
    ready = False
    while True:
        for child in children:
            child.require_alive()
        if not ready and (ready := _is_healthy(server)):
            ports = ", ".join(
                f"{join_address(server.host, each.grpc_port)} ({each.model_names[0]})" for each in models
            )
            url = f"http{'s' if server.ssl_certfile else ''}://{join_address(server.host, server.port)}/v1"
            print(f"Ready: OpenAI API at {url}, gRPC at {ports}", flush=True)
        time.sleep(_POLL_SECONDS)


def _is_healthy(server: Settings) -> bool:
    host = reachable_host(server.host)
    connection = http.client.HTTPConnection(host, server.port, timeout=1)
    if server.ssl_certfile:
        # It is our own child, and nothing secret is sent.
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, server.port, timeout=1, context=trusting)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
