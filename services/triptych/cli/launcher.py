"""`triptych serve`: checks the models, then runs and supervises every service as a subprocess."""

import contextlib
import http.client
import logging
import multiprocessing
import signal
import ssl
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NoReturn

from triptych.checkpoints.hub import fetch_weights, missing_weight_files
from triptych.cli.service_process import ServiceProcess, drain, stop_all
from triptych.core.errors import StartupError
from triptych.core.ports import join_address, listen, reachable_host
from triptych.core.settings import DECODER, ENCODER, GATEWAY, TOKENIZER, Settings, flag
from triptych.core.tls import Certificate
from triptych.models.family import Family
from triptych.models.planning.memory_plan import replicas
from triptych.models.planning.placement import place
from triptych.models.registry import open_family
from triptych.telemetry.logs import repeating_progress

logger = logging.getLogger(__name__)

_MAX_TEMP_ROOT_LENGTH = 60
"""Length from which TMPDIR is too long to hold Unix sockets, whose paths are limited to about 100 bytes."""
_POLL_SECONDS = 0.1
_START_POLL_SECONDS = 0.03
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def launch(server: Settings, models: list[Settings]) -> None:
    """Serves `models` behind one gateway until a signal stops the launcher.

    `server` holds the server-wide settings. Raises `StartupError` if any service cannot start.
    """
    with contextlib.suppress(KeyboardInterrupt), running_services(server, models) as processes:
        _print_ready(server, processes)
        _supervise(server, processes)


@contextlib.contextmanager
def running_services(server: Settings, models: list[Settings]) -> Iterator[list[ServiceProcess]]:
    """Keeps every service running and ready for the block. A stop signal raises KeyboardInterrupt."""
    models = [_offset_ports(model, index) for index, model in enumerate(models)]
    _install_signal_handlers()
    processes: list[ServiceProcess] = []
    temp_root = None if len(tempfile.gettempdir()) < _MAX_TEMP_ROOT_LENGTH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="triptych-", dir=temp_root) as temp_dir:
        try:
            Certificate.from_settings(server)  # Raises if the TLS files are bad.
            _check_ports_free(server, models)
            with repeating_progress():
                prepared_models = _prepare_models(models)

            if len(server.api_key) > 1:
                # A stray word, or a key with spaces in a variable, shows here as one key too many.
                logger.info("accepting %d API keys", len(server.api_key))
            logger.info("starting the services")
            for model_index, (family, stage_settings) in enumerate(prepared_models):
                # Each process is recorded as it starts, so that it is stopped if a signal comes meanwhile.
                for process in _start_stages(family, stage_settings, temp_dir, model_index):
                    processes.append(process)
            processes.append(_start_gateway(server, models, processes, temp_dir))

            _wait_until_ready(server, processes)
            yield processes
        except KeyboardInterrupt:
            logger.info("stopping")
            raise
        finally:
            for signum in _STOP_SIGNALS:
                signal.signal(signum, signal.SIG_IGN)
            stop_all(processes)


def _install_signal_handlers() -> None:
    """Makes each stop signal raise a KeyboardInterrupt whose argument is the signal's number."""

    def raise_interrupt(signum: int, _frame: object) -> NoReturn:
        raise KeyboardInterrupt(signum)

    for signum in _STOP_SIGNALS:
        is_under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(signum, raise_interrupt)


def _offset_ports(model: Settings, model_index: int) -> Settings:
    """Adds a model's index to its gRPC ports, so that each model has its own."""
    health_port = model.grpc_health_port + model_index if model.grpc_health_port else None
    return replace(model, grpc_port=model.grpc_port + model_index, grpc_health_port=health_port)


def _check_ports_free(server: Settings, models: list[Settings]) -> None:
    """Raises `StartupError` if a port is in use. All are bound at once, so that duplicates fail too."""
    ports = [("port", server.port), ("health_port", server.health_port)]
    for model in models:
        ports.append(("grpc_port", model.grpc_port))
        ports.append(("grpc_health_port", model.grpc_health_port))
    with contextlib.ExitStack() as sockets:
        for setting_name, port in ports:
            if port:
                sockets.enter_context(listen(server.host, port, flag(setting_name)))


def _prepare_models(models: list[Settings]) -> list[tuple[Family, dict[str, Settings]]]:
    """Checks that the models fit this machine, and only then downloads any missing weights.

    Returns each model's family, and its settings by stage name.
    """
    families = []
    for model in models:
        logger.info("finding %s", model.model)
        families.append(open_family(model, weights=False))
    stage_settings = place(list(zip(families, models, strict=True)))

    for family, model in zip(families, models, strict=True):
        if missing_weight_files(family.checkpoint):
            # The stages check the headers too, but only after the download.
            # A subprocess runs the check, so that the launcher never imports torch.
            with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as pool:
                pool.submit(_check_headers, model).result()
            fetch_weights(family.checkpoint)
    return list(zip(families, stage_settings, strict=True))


def _check_headers(model: Settings) -> None:
    """Raises `StartupError` if a checkpoint's tensors do not match its config. Runs in a subprocess."""
    from triptych.models.planning.inspection import inspect

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    family = open_family(model, weights=False)
    inspect(family).require_none(family)


def _start_stages(
    family: Family, stage_settings: dict[str, Settings], temp_dir: str, model_index: int
) -> Iterator[ServiceProcess]:
    """Starts and yields every replica of one model's stages, connected by Unix sockets in `temp_dir`."""
    socket_paths = {}
    for stage, num_replicas in replicas(family, stage_settings[TOKENIZER]).items():
        socket_paths[stage] = [f"{temp_dir}/{model_index}-{stage}-{index}" for index in range(num_replicas)]

    for stage, settings in stage_settings.items():
        for socket_path in socket_paths[stage]:
            replica_settings = replace(
                settings,
                # Given the resolved folder, the stages need no network and cannot load different revisions.
                model=str(family.checkpoint.folder),
                revision=None,
                # The launcher has said that the model falls back, so the stages need not.
                model_impl="transformers" if family.is_fallback else settings.model_impl,
                served_model_name=settings.model_names,
                shared_cores_file=None if settings.is_on_gpu else f"{temp_dir}/cores",
                encoder_address=tuple(f"unix:{path}" for path in socket_paths[ENCODER]),
                decoder_address=tuple(f"unix:{path}" for path in socket_paths[DECODER]),
                uds=socket_path,
            )
            display_name = f"the {stage} of {settings.model}"
            yield ServiceProcess(stage, replica_settings, display_name=display_name, temp_dir=temp_dir)


def _start_gateway(
    server: Settings, models: list[Settings], stages: list[ServiceProcess], temp_dir: str
) -> ServiceProcess:
    """Starts the gateway, which calls the tokenizers among `stages` and exports the metrics of them all."""
    tokenizers = [stage for stage in stages if stage.service == TOKENIZER]
    settings = replace(
        server,
        tokenizer_address=tuple(f"unix:{tokenizer.settings.uds}" for tokenizer in tokenizers),
        metrics_from=tuple(f"unix:{stage.settings.uds}" for stage in stages),
        max_concurrent_requests=max(model.max_concurrent_requests for model in models),
    )
    return ServiceProcess(GATEWAY, settings, display_name="the gateway", temp_dir=temp_dir)


def _wait_until_ready(server: Settings, processes: list[ServiceProcess]) -> None:
    """Waits until every service has loaded and the gateway is healthy.

    A process that exits before then raises `StartupError`, since a restart would only fail in the same way.
    """
    while not (all(process.has_started for process in processes) and _is_gateway_healthy(server)):
        for process in processes:
            if exit_reason := process.poll():
                raise StartupError(exit_reason)
        time.sleep(_START_POLL_SECONDS)


def _is_gateway_healthy(server: Settings) -> bool:
    """Returns whether the gateway answers `GET /health` with 200."""
    host = reachable_host(server.host)
    connection: http.client.HTTPConnection
    if server.ssl_certfile:
        # The certificate is not verified: the server is our own subprocess, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, server.port, timeout=1, context=context)
    else:
        connection = http.client.HTTPConnection(host, server.port, timeout=1)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _print_ready(server: Settings, processes: list[ServiceProcess]) -> None:
    models = [process.settings for process in processes if process.service == TOKENIZER]
    scheme = "https" if server.ssl_certfile else "http"
    url = f"{scheme}://{join_address(server.host, server.port)}/v1"
    grpc_addresses = ", ".join(
        f"{join_address(server.host, model.grpc_port)} ({model.model_names[0]})" for model in models
    )
    page = f"; try it in a browser at {url.removesuffix('v1')}" if server.playground else ""
    print(f"Ready: OpenAI API at {url}, gRPC at {grpc_addresses}{page}", flush=True)


def _supervise(server: Settings, processes: list[ServiceProcess]) -> None:
    """Restarts dead processes until a stop signal comes. After SIGTERM, requests in flight may finish."""
    try:
        while True:
            for process in processes:
                process.restart_if_dead()
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt as interrupt:
        if interrupt.args == (signal.SIGTERM,):
            logger.info("draining")
            drain(processes, server.drain_timeout)
        raise
