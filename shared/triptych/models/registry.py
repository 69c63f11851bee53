"""The supported families, by config.json's `model_type`. Each is imported only when it is used."""

import importlib
from typing import cast

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.hub import fetch_weights, open_checkpoint
from triptych.core.errors import StartupError
from triptych.core.settings import Settings
from triptych.models.family import Family

_FAMILIES = {
    "idefics3": "triptych.models.idefics3",
    "llama": "triptych.models.llama",
    "voxtral_realtime": "triptych.models.voxtral_realtime",
    "whisper": "triptych.models.whisper",
}


def open_family(settings: Settings, *, weights: bool = True) -> Family:
    """An unsupported model is refused before its weights are downloaded."""
    family = _describe(open_checkpoint(settings.model, settings.revision, settings.download_dir))
    if weights:
        fetch_weights(settings.model, family.checkpoint)
    return family


def _describe(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    if model_type not in _FAMILIES:
        raise StartupError(
            f"{checkpoint.folder} has the model type {model_type!r}; supported: {', '.join(_FAMILIES)}"
        )
    if checkpoint.config.get("quantization_config"):
        raise StartupError(f"{checkpoint.folder} is quantised, which is not supported")
    try:
        return cast(Family, importlib.import_module(_FAMILIES[model_type]).describe(checkpoint))
    except KeyError as error:
        raise StartupError(f"{checkpoint.folder / 'config.json'} lacks the field {error}") from None
