"""Runs one service in the current process, for `triptych gateway`, `tokenizer`, `encoder` and `decoder`.

Each service's `main` module provides `load(settings)` and `async serve(settings, loaded)`.
"""

import ctypes
import gc
import importlib
import logging
import os
import socket
import sys
from pathlib import Path
from typing import NoReturn

import uvloop

from triptych.checkpoints.checkpoint import hub_name
from triptych.cli.heartbeat import attach_to_launcher, send_heartbeats
from triptych.core.errors import StartupError
from triptych.core.redaction import redact
from triptych.core.settings import Settings
from triptych.core.sizes import MIB
from triptych.telemetry.logs import repeating_progress, start_logging
from triptych.telemetry.metrics import start_metrics
from triptych.telemetry.traces import tracing

logger = logging.getLogger(__name__)

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_EXIT_CODE_SIGINT = 130
_DEFAULT_ENV_VARS = {
    # The idle threads of these two pools would spin, and compete with the kernels' threads.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "NONE",
    "TRANSFORMERS_VERBOSITY": "error",
}


def run_service(service: str, settings: Settings) -> NoReturn:
    """Loads a service and serves until it is stopped or fails, then exits the process."""
    launcher_socket = attach_to_launcher()
    log_name = f"{service} {_short_model_name(redact(settings.model))}".strip()
    start_logging(log_name, settings.log_level, settings.log_format)
    start_metrics(service, settings.model_names[0])
    for name, value in _DEFAULT_ENV_VARS.items():
        os.environ.setdefault(name, value)

    exit_code = 0
    try:
        with tracing(service, settings.otlp_traces_endpoint):
            # Imports create millions of long-lived objects, which the garbage collector would keep scanning.
            gc.disable()
            with repeating_progress():
                module = importlib.import_module(f"triptych.{service}.main")
                loaded = module.load(settings)
            _tune_malloc()
            gc.freeze()
            gc.enable()

            loop = uvloop.new_event_loop()
            if launcher_socket:
                loop.call_soon(send_heartbeats, launcher_socket, loop)
            loop.run_until_complete(module.serve(settings, loaded))
    except (StartupError, MemoryError) as error:
        exit_code = 1
        message = redact(str(error)) or f"the {service} ran out of memory"
        _report_fatal_error(message, launcher_socket, settings.log_format)
    except KeyboardInterrupt:
        exit_code = _EXIT_CODE_SIGINT
    # Skip interpreter shutdown, which would free memory that threads in native code may still be using.
    os._exit(exit_code)


def _report_fatal_error(message: str, launcher_socket: socket.socket | None, log_format: str) -> None:
    """Sends the message to the launcher to print, or prints it here if there is no launcher."""
    if launcher_socket:
        launcher_socket.sendall(message.encode())
    elif log_format == "json":
        logger.error("%s", message)
    else:
        print(f"error: {message}", file=sys.stderr, flush=True)


def _tune_malloc() -> None:
    """Makes glibc keep large freed buffers for reuse.

    By default it returns them to the OS at once, so each image's buffers would be faulted in and zeroed anew.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        # The memory that loading has freed will not be needed again.
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 16 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 48 * MIB)


def _short_model_name(model: str) -> str:
    """Returns a model's name without its owner or parent folders, for log lines."""
    return Path(hub_name(Path(model)) or model).name
