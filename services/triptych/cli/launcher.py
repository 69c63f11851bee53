"""`triptych serve`: checks what it can, then runs the very commands that pods run, as children."""

import contextlib
import http.client
import logging
import multiprocessing
import signal
import ssl
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NoReturn

from triptych.checkpoints.hub import fetch_weights, missing_weight_files
from triptych.cli.children import Child, drain, stop_all
from triptych.cli.flags import flag
from triptych.core.errors import StartupError
from triptych.core.ports import join_address, listen, reachable_host
from triptych.core.settings import DECODER, ENCODER, GATEWAY, TOKENIZER, Settings
from triptych.core.tls import Certificate
from triptych.models.family import Family
from triptych.models.planning.memory_plan import replicas
from triptych.models.planning.placement import place
from triptych.models.registry import open_family

logger = logging.getLogger(__name__)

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
            signal.signal(number, _interrupt)
    children: list[Child] = []
    short_enough = len(tempfile.gettempdir()) < _MAX_SOCKET_FOLDER
    with tempfile.TemporaryDirectory(prefix="triptych-", dir=None if short_enough else "/tmp") as sockets:
        try:
            placed = _check(server, models)
            logger.info("starting the services")
            for index, (family, own) in enumerate(placed):
                _start_stages(family, own, sockets, index, children)
            stages = {child: f"unix:{child.settings.uds}" for child in children}
            gateway = replace(
                server,
                tokenizer_address=tuple(
                    address for child, address in stages.items() if child.service == TOKENIZER
                ),
                metrics_from=tuple(stages.values()),
                max_concurrent_requests=max(model.max_concurrent_requests for model in models),
            )
            children.append(Child(GATEWAY, gateway, "the gateway", sockets))
            _await_ready(server, models, children)
            _supervise(server, children)
        except KeyboardInterrupt:
            logger.info("stopping")
        finally:
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            stop_all(children)


def _interrupt(number: int, _: object) -> NoReturn:
    raise KeyboardInterrupt(number)


def _with_own_ports(model: Settings, index: int) -> Settings:
    health_port = model.grpc_health_port and model.grpc_health_port + index
    return replace(model, grpc_port=model.grpc_port + index, grpc_health_port=health_port)


def _check(server: Settings, models: list[Settings]) -> list[tuple[Family, dict[str, Settings]]]:
    Certificate.of(server)
    wanted = [(server, "port"), (server, "health_port")]
    wanted += [(model, name) for model in models for name in ("grpc_port", "grpc_health_port")]
    with contextlib.ExitStack() as ports:
        for settings, name in wanted:
            if port := getattr(settings, name):
                ports.enter_context(listen(server.host, port, flag(name)))
    families = []
    for model in models:
        logger.info("finding %s", model.model)
        families.append(open_family(model, weights=False))
    placed = place(list(zip(families, models, strict=True)))
    for family, model in zip(families, models, strict=True):
        if missing_weight_files(family.checkpoint):
            # Each stage does this too, but only after the download. Apart, so that torch does not stay here.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
                apart.submit(_inspect, model).result()
            fetch_weights(family.checkpoint)
    return list(zip(families, placed, strict=True))


def _inspect(model: Settings) -> None:
    from triptych.models.planning.inspection import inspect

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    inspect(family := open_family(model, weights=False)).require_none(family)


def _start_stages(
    family: Family, stages: dict[str, Settings], sockets: str, index: int, children: list[Child]
) -> None:
    paths = {
        name: [f"{sockets}/{index}-{name}-{replica}" for replica in range(count)]
        for name, count in replicas(family, stages[TOKENIZER]).items()
    }
    for name, asked in stages.items():
        # Given the folder, the stages need no network, and cannot find different revisions.
        stage = replace(
            asked,
            model=str(family.checkpoint.folder),
            revision=None,
            served_model_name=asked.model_names,
            shared_cores_file=None if asked.is_on_gpu else f"{sockets}/cores",
            encoder_address=tuple(f"unix:{path}" for path in paths[ENCODER]),
            decoder_address=tuple(f"unix:{path}" for path in paths[DECODER]),
        )
        for path in paths[name]:
            children.append(Child(name, replace(stage, uds=path), f"the {name} of {asked.model}", sockets))


def _await_ready(server: Settings, models: list[Settings], children: list[Child]) -> None:
    """A child that cannot start once would not start the next time either."""
    while not (all(child.has_started for child in children) and _is_healthy(server)):
        for child in children:
            if cause := child.cause_of_death():
                raise StartupError(cause)
        time.sleep(_POLL_SECONDS)
    ports = ", ".join(
        f"{join_address(server.host, each.grpc_port)} ({each.model_names[0]})" for each in models
    )
    url = f"http{'s' if server.ssl_certfile else ''}://{join_address(server.host, server.port)}/v1"
    print(f"Ready: OpenAI API at {url}, gRPC at {ports}", flush=True)


def _supervise(server: Settings, children: list[Child]) -> None:
    try:
        while True:
            for child in children:
                child.keep_alive()
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt as stop:
        if stop.args == (signal.SIGTERM,):
            logger.info("draining")
            drain(children, server.drain_timeout)
        raise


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
