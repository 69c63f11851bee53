"""Any other model: transformers' own layers, with our attention, linear layers and scheduler.

- `architecture` learns a model's specs from dry runs (`text_probe`, `image_probe`, `stubs`), or refuses it.
- `model` builds it without weights, `modules` swaps its layers for ours, and `weights` fills them.
- `language_model`, `tower` and `processor` are what the three stages run.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields
from pathlib import Path
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family

_Rename = Callable[[str], str]


def describe(checkpoint: Checkpoint, tp_size: int = 1) -> Family:
    """Describes a model by a dry run of its code in transformers. Raises StartupError if it cannot be served.

    A process without torch, such as the launcher, leaves the dry run to a subprocess, and so stays small.
    """
    # transformers would repeat its remarks on a config each time that the model is built.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    examine = _examine if "torch" in sys.modules else _examine_in_subprocess
    family, rename = examine(checkpoint, tp_size)
    checkpoint.set_tensor_renames([(".+", lambda match: rename(match[0]))])
    return family


def _examine(checkpoint: Checkpoint, tp_size: int) -> tuple[Family, _Rename]:
    from triptych.models.families.transformers_fallback.architecture import examine

    return examine(checkpoint, tp_size)


def _examine_in_subprocess(checkpoint: Checkpoint, tp_size: int) -> tuple[Family, _Rename]:
    stored_names = list(checkpoint.tensors)
    checkpoint.clear_cached_headers()
    arguments = (checkpoint.folder, checkpoint.config, checkpoint.processor_overrides, tp_size, stored_names)
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as pool:
        family_fields, names = pool.submit(_examine_folder, *arguments).result()
    return Family(checkpoint, **family_fields), lambda name: names.get(name, name)


def _examine_folder(
    folder: Path,
    config: dict[str, Any],
    processor_overrides: Mapping[str, Any],
    tp_size: int,
    names: list[str],
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns what can be pickled: the family's fields but its checkpoint, and each tensor's new name."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    checkpoint = Checkpoint(folder)
    checkpoint.config = config
    checkpoint.processor_overrides = processor_overrides
    family, rename = _examine(checkpoint, tp_size)
    family_fields = {
        each.name: getattr(family, each.name) for each in fields(family) if each.name != "checkpoint"
    }
    return family_fields, {name: rename(name) for name in names}
