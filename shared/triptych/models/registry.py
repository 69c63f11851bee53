"""The native families, by config.json's `model_type`. Each is imported only when it is used."""

import importlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.hub import fetch_weights, open_checkpoint
from triptych.checkpoints.quantization_config import load_time_quantization
from triptych.core.errors import StartupError
from triptych.core.settings import ENCODER, Settings
from triptych.models.decoder_pooling import as_pooling_model, is_pooling_checkpoint
from triptych.models.families import transformers_fallback
from triptych.models.family import Family
from triptych.models.kv_cache_layout import KVCacheDtypes
from triptych.models.rope_scaling import apply_rope_scaling

logger = logging.getLogger(__name__)

_FAMILY_MODULES = {
    "aria": "aria",
    "bert": "bert",
    "clip": "clip",
    "deepseek_vl_v2": "deepseek_vl2",
    "gemma3": "gemma3",
    "gemma3_text": "gemma3",
    "gemma4": "gemma4",
    "gemma4_assistant": "gemma4",
    "gemma4_text": "gemma4",
    "gemma4_unified": "gemma4",
    "gemma4_unified_assistant": "gemma4",
    "gemma4_unified_text": "gemma4",
    "glm_ocr": "glm_ocr",
    "idefics3": "idefics3",
    "llama": "text_only",
    "mistral": "text_only",
    "qwen2": "text_only",
    "qwen2_5_vl": "qwen_vl",
    "qwen2_vl": "qwen_vl",
    "qwen3": "text_only",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5",
    "qwen3_5_text": "qwen3_5",
    "qwen3_asr": "qwen3_asr",
    "qwen3_moe": "qwen3_moe",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "roberta": "bert",
    "siglip": "siglip",
    "siglip2": "siglip",
    "smolvlm": "idefics3",
    "voxtral_realtime": "voxtral_realtime",
    "whisper": "whisper",
    "xlm-roberta": "bert",
}
_NATIVE_ON_REAL_WEIGHTS = ("bert", "idefics3", "llama", "siglip", "smolvlm", "whisper")
"""The model types that the tests run on published weights. The others have only small random ones."""
_FALLBACK_ON_REAL_WEIGHTS = ("gpt2", "idefics3")


def open_family(settings: Settings, *, weights: bool = True) -> Family:
    """Opens the checkpoint that `settings` name and describes it. With `weights`, also downloads them.

    An unsupported model, or a flag that does not suit it, is refused before any weights are downloaded.
    """
    checkpoint = open_checkpoint(settings.model, settings.revision, settings.download_dir)
    checkpoint.apply_overrides(settings.config_overrides)
    checkpoint.processor_overrides = settings.mm_processor_kwargs
    family = _apply_runner(_describe(checkpoint, settings), settings.runner)
    if settings.language_model_only and family.has_decoder:
        family = _without_towers(family)
    family.language_model.check_tp_size(settings.tensor_parallel_size)
    quantization = load_time_quantization(checkpoint, settings.quantization)
    kv_cache_dtypes = KVCacheDtypes.choose(settings, quantization)
    family = replace(family, quantization=quantization, kv_cache_dtypes=kv_cache_dtypes)
    if weights:
        fetch_weights(checkpoint)
    return family


def describe_support(family: Family) -> str:
    """Says whether a model is native or falls back, and whether its type has been tested on real weights."""
    implementation = "falls back to transformers" if family.is_fallback else "native"
    tested_types = _FALLBACK_ON_REAL_WEIGHTS if family.is_fallback else _NATIVE_ON_REAL_WEIGHTS
    if family.checkpoint.config["model_type"] in tested_types:
        return f"{implementation}; this model type has been tested on real weights"
    if family.is_fallback:
        return f"{implementation}; this model type has not been tested that way on real weights"
    return f"{implementation}; this model type has been tested only on small random weights"


def select_stage_weights(family: Family, stage: str) -> bool:
    """Limits a hub snapshot that lacks some shards to those that a stage reads. Returns whether it did."""
    checkpoint = family.checkpoint
    filenames = checkpoint.weight_files
    is_complete = all((checkpoint.folder / name).exists() for name in filenames)
    # Any other folder's fingerprint depends on all its tensors. An encoder without towers is refused later.
    if is_complete or len(filenames) == 1 or not checkpoint.commit or not family.towers:
        return False
    pattern = re.compile(stage_weights_pattern(family, stage))
    checkpoint.select_weight_files(lambda name: bool(pattern.match(name)))
    return True


def stage_weights_pattern(family: Family, stage: str) -> str:
    """Returns a regex that matches at the start of the names of the encoder's or the decoder's tensors."""
    prefixes = "|".join(re.escape(prefix) for tower in family.towers for prefix in tower.weight_prefixes)
    return f"(?:{prefixes})" if stage == ENCODER else f"(?!{prefixes})"


def _apply_runner(family: Family, runner: str) -> Family:
    """Returns the family as one that generates or one that pools, as `--runner` and its files decide."""
    if not family.has_decoder:
        if runner == "generate":
            raise StartupError(f"--runner generate: {family.checkpoint.name} can only embed or rerank")
        return family
    if runner == "pooling" or (runner == "auto" and is_pooling_checkpoint(family)):
        with reporting_config_errors(family.checkpoint):
            return as_pooling_model(family)
    return family


def _without_towers(family: Family) -> Family:
    """Returns the family as one that takes only text."""
    if list(family.modalities) == ["audio"]:
        raise StartupError(f"--language-model-only: {family.checkpoint.name} only transcribes speech")
    prefixes = tuple(prefix for tower in family.towers for prefix in tower.weight_prefixes)
    patterns = [family.ignored_weights, *(f"^{re.escape(prefix)}" for prefix in prefixes)]
    ignored_weights = "|".join(filter(None, patterns))
    return replace(family, modalities={}, unused_tower_prefixes=prefixes, ignored_weights=ignored_weights)


def _describe(checkpoint: Checkpoint, settings: Settings) -> Family:
    """Calls `describe` of the family that the config's `model_type` and `--model-impl` choose."""
    model_type = str(checkpoint.config.get("model_type"))
    is_native = model_type in _FAMILY_MODULES
    if settings.model_impl == "transformers" or (settings.model_impl == "auto" and not is_native):
        fallback = transformers_fallback.describe(checkpoint, settings.tensor_parallel_size)
        if settings.model_impl == "auto":
            logger.info("%s has no native implementation, so it falls back to transformers", model_type)
        return fallback
    if not is_native:
        # Gemma 4's draft models are registered only to be refused with their reason.
        native_types = [name for name in _FAMILY_MODULES if not name.endswith("_assistant")]
        raise StartupError(
            f"{checkpoint.name} has the model type {model_type!r}, which --model-impl "
            f"{settings.model_impl} does not allow; native: {', '.join(native_types)}"
        )
    with reporting_config_errors(checkpoint):
        module = importlib.import_module(f"triptych.models.families.{_FAMILY_MODULES[model_type]}")
        family: Family = module.describe(checkpoint)
        if not family.has_decoder:
            return family
        language_model = apply_rope_scaling(family.language_model, checkpoint.overridden_rope_fields)
    return replace(family, language_model=language_model)


@contextmanager
def reporting_config_errors(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns the errors that a missing or bad config field causes into a StartupError about config.json."""
    path = f"{checkpoint.name}/config.json"
    try:
        yield
    except KeyError as error:
        raise StartupError(f"{path} lacks the field {error}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(f"{path} has a bad value: {error}") from None
