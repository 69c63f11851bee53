"""Runs one service in this process. Its module has `load(settings)` and `async serve(settings, loaded)`."""

import ctypes
import gc
import importlib
import logging
import os
import sys
from pathlib import Path
from typing import NoReturn

import uvloop

from triptych.cli.lifeline import beat, hold_lifeline
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.core.sizes import MIB
from triptych.telemetry.logs import start_logging
from triptych.telemetry.metrics import start_metrics
from triptych.telemetry.traces import tracing

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LIBRARY_SETTINGS = {
    # Their idle threads would spin against the kernels'.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "NONE",
    "TRANSFORMERS_VERBOSITY": "error",
}


def run_service(service: str, settings: Settings) -> NoReturn:
    lifeline = hold_lifeline()
    start_logging(f"{service} {short_name(settings.model)}".strip(), settings.log_level, settings.log_format)
    start_metrics(service, settings.model_names[0])
    for name, value in _LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    status = 0
    try:
        with tracing(service, settings.otlp_traces_endpoint):
            # Imports make millions of lasting objects, which the collector would keep going over.
            gc.disable()
            module = importlib.import_module(f"triptych.{service}.main")
            loaded = module.load(settings)
            _keep_freed_memory()
            gc.freeze()
            gc.enable()
            loop = uvloop.new_event_loop()
            if lifeline:
                loop.call_soon(beat, lifeline, loop)
            loop.run_until_complete(module.serve(settings, loaded))
    except (StartupError, MemoryError) as error:
        status, problem = 1, str(error) or f"the {service} ran out of memory"
        if lifeline:
            lifeline.sendall(problem.encode())
        elif settings.log_format == "json":
            logging.getLogger(__name__).error("%s", problem)
        else:
            print(f"error: {problem}", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        status = 130
    # Threads may be deep in native code, which an orderly teardown would pull from under them.
    os._exit(status)


def _keep_freed_memory() -> None:
    """glibc hands large buffers back at once, so each picture's would be faulted in and zeroed anew."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        # What loading left behind is not needed again.
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 16 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 48 * MIB)


def short_name(model: str) -> str:
    path = Path(model)
    return (
        path.parts[-3].split("--")[-1]
        if path.parent.name == "snapshots" and len(path.parts) > 2
        else path.name
    )
