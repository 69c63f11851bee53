"""Idefics3, SmolVLM and SmolVLM2: images cut into square crops, a SigLIP tower and a Llama."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.models.family import Family, ResizableImageSpec, TowerSpec
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model

_VISION_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_size": 1152,
    "image_size": 224,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 16,
    "num_hidden_layers": 12,
    "patch_size": 32,
}
"""The defaults of transformers' Idefics3VisionConfig."""
MAX_LONGEST_EDGE = 4096
"""The largest size, in pixels, to which `mm_processor_kwargs` may have an image resized."""


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the SigLIP config, with defaults filled in."""
    return checkpoint.config_section("vision_config", _VISION_DEFAULTS)


def scale_factor(checkpoint: Checkpoint) -> int:
    """The side, in patches, of the square that the pixel shuffle makes one token."""
    factor: int = checkpoint.config_section("", {"scale_factor": 2})["scale_factor"]
    return factor


def describe(checkpoint: Checkpoint) -> Family:
    """Describes an Idefics3 checkpoint or a `smolvlm` one, which for images differs only in name."""
    config = checkpoint.config_section("text_config", LLAMA_DEFAULTS)
    if config.get("model_type", "llama") != "llama":
        raise StartupError(f"this Idefics3 has a {config['model_type']!r} language model; supported: llama")
    is_tied = bool(config.get("tie_word_embeddings") or checkpoint.config.get("tie_word_embeddings"))
    language_model = llama_model(
        config, llama_layer(config), prefix="model.text_model", tie_word_embeddings=is_tied
    )
    vision = vision_config(checkpoint)
    max_crops = 1 + cdiv(MAX_LONGEST_EDGE, vision["image_size"]) ** 2
    tokens_per_crop = (vision["image_size"] // vision["patch_size"] // scale_factor(checkpoint)) ** 2
    tower = TowerSpec(
        implementation=f"{__name__}.tower:Idefics3Tower",
        weight_prefixes=("model.vision_model.", "model.connector."),
        hidden_size=vision["hidden_size"],
        required_biases=r"^model\.vision_model\.",
        max_output_tokens=max_crops * tokens_per_crop,
    )
    image = ResizableImageSpec(
        f"{__name__}.processor:Idefics3Processor", tower, f"{__name__}.cost:photo_costs"
    )
    family = Family(checkpoint, language_model, {"image": image})
    if checkpoint.config["model_type"] == "smolvlm":
        return replace(family, frame_captions=f"{__name__}.video:SmolVLMCaptions")
    return family
