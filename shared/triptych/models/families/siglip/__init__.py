"""SigLIP and SigLIP 2, which embed texts and images in one space. They run in the encoder alone.

SigLIP 2's checkpoints of fixed resolution have the model type `siglip`. The type `siglip2` is its NaFlex
variant, which keeps an image's aspect ratio.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.dual_encoder import describe_dual_encoder
from triptych.models.family import Family, TokenizerOverrides
from triptych.models.pooling import PoolerSpec

_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
}
_TEXT_DEFAULTS = _DEFAULTS | {"max_position_embeddings": 64, "vocab_size": 32000}
_VISION_DEFAULTS = _DEFAULTS | {"image_size": 224, "num_patches": 256, "patch_size": 16}
_DEFAULT_MAX_PATCHES = 256


def text_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.config_section("text_config", _TEXT_DEFAULTS)


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return checkpoint.config_section("vision_config", _VISION_DEFAULTS)


def max_num_patches(checkpoint: Checkpoint) -> int:
    """The most patches to which NaFlex scales an image."""
    return int(checkpoint.image_processor_config.get("max_num_patches") or _DEFAULT_MAX_PATCHES)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a checkpoint with both of SigLIP's towers."""
    vision = vision_config(checkpoint)
    is_naflex = checkpoint.config["model_type"] == "siglip2"
    variant = "NaFlex" if is_naflex else "Siglip"
    family = describe_dual_encoder(
        checkpoint,
        text_config(checkpoint),
        vision,
        width=vision["hidden_size"],
        num_patches=max_num_patches(checkpoint)
        if is_naflex
        else (vision["image_size"] // vision["patch_size"]) ** 2,
        text_tower=f"{__name__}.towers:SiglipTextTower",
        image_tower=f"{__name__}.towers:{variant}ImageTower",
        processor=f"{__name__}.processor:{variant}Processor",
    )
    # transformers' SiglipTokenizer is not built on tokenizer.json, which keeps some of the punctuation.
    is_first_tokenizer = (
        checkpoint.read_json("tokenizer_config.json").get("tokenizer_class") == "SiglipTokenizer"
    )
    return replace(
        family,
        tokenizer_overrides=TokenizerOverrides(uses_tokenizer_as_saved=is_first_tokenizer),
        pooler=PoolerSpec(
            normalize=True,
            strips_punctuation=is_first_tokenizer,
            padded_length=family.context_length,
        ),
    )
