"""The tokenizer service's entry points: `load`, then `serve`."""

import functools
import logging
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from triptych.core.settings import Settings
from triptych.core.tls import Certificate
from triptych.models.family import Family
from triptych.models.registry import open_family
from triptych.rpc.server import require_free_port

logger = logging.getLogger(__name__)

_SCAN_FUNCTION = "create_import_structure_from_path"


def load(settings: Settings) -> Callable[[], Awaitable[None]]:
    """Checks the port and the TLS certificate, loads the model's tokenizer side, and returns its server."""
    require_free_port(settings, public=True)
    Certificate.from_settings(settings)
    family = open_family(settings, weights=False)
    logger.info("loading the tokenizer and the preprocessor")
    if (settings.max_model_len or 0) > family.context_length:
        logger.warning("--max-model-len is past this model's limit, so %d applies", family.context_length)

    set_up_torch(family)
    # Imported only now, because transformers looks for torch once, as it is imported.
    import_transformers()
    from triptych.tokenizer.loading import load_served_model
    from triptych.tokenizer.server import run_server

    return functools.partial(run_server, settings, load_served_model(family, settings))


async def serve(_: Settings, run_server: Callable[[], Awaitable[None]]) -> None:
    """Serves the public gRPC API until the server stops or the warm-up request fails."""
    await run_server()


def set_up_torch(family: Family) -> None:
    """Imports torch for audio and for the fallback, and hides it from this process for any other model.

    transformers' tokenizers and PIL image processors do not use torch. Where it is installed they import it
    all the same, and its compiler too, which doubles the tokenizer's start and triples its memory.
    """
    if family.is_fallback or "audio" in family.modalities:
        import torch

        # Requests are prepared concurrently, each on one thread.
        torch.set_num_threads(1)
    else:
        # This is how Python marks a module as missing.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def import_transformers() -> None:
    """Imports transformers and its package of models, with one scan of the models' sources instead of two.

    Each import scans them, which takes a fifth of the tokenizer's start. The first scan is cached, but under
    another spelling of the folder's path.
    """
    import transformers
    from transformers.utils import import_utils

    scan = getattr(import_utils, _SCAN_FUNCTION, None)
    if scan is None:
        return
    folder = Path(transformers.__file__).with_name("models")
    spellings = {str(folder / "__init__.py"): folder}
    setattr(import_utils, _SCAN_FUNCTION, lambda path: scan(spellings.get(path, path)))
    try:
        import transformers.models
    finally:
        setattr(import_utils, _SCAN_FUNCTION, scan)
