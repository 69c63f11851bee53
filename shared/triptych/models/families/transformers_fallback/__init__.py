"""Any other model: transformers' own layers, with our attention, linear layers and scheduler.

- `architecture` learns a model's specs from a dry run (`text_probe`, `image_probe`, `stubs`), or refuses it.
- `model` builds it without weights, `modules` swaps its layers for ours, and `weights` fills them.
- `language_model`, `tower` and `processor` are what the three stages run.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family


def describe(checkpoint: Checkpoint, tp_size: int = 1) -> Family:
    """Describes a model by a dry run of its code in transformers. Raises StartupError if it cannot be served.

    A process without torch, such as the launcher, leaves the dry run to a subprocess, and so stays small.
    """
    # It would repeat its remarks on a config each time that the model is built.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if "torch" in sys.modules:
        family, rename = _examine(checkpoint, tp_size)
    else:
        stored_names = list(checkpoint.tensors)
        checkpoint.clear_cached_headers()
        with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as pool:
            family, names = pool.submit(_examine_names, checkpoint, tp_size, stored_names).result()

        def rename(name: str) -> str:
            return names.get(name, name)

    checkpoint.set_tensor_renames([(".+", lambda match: rename(match[0]))])
    return replace(family, checkpoint=checkpoint)


def _examine(checkpoint: Checkpoint, tp_size: int) -> tuple[Family, Callable[[str], str]]:
    from triptych.models.families.transformers_fallback.architecture import examine

    return examine(checkpoint, tp_size)


def _examine_names(checkpoint: Checkpoint, tp_size: int, names: list[str]) -> tuple[Family, dict[str, str]]:
    """Runs in a subprocess, which cannot return a function, and so renames the tensors itself."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    family, rename = _examine(checkpoint, tp_size)
    return family, {name: rename(name) for name in names}
