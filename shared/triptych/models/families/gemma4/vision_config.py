"""How Gemma 4 takes images: its tower's config, and the processor's settings."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import ModalitySpec, ResizableImageSpec, TowerSpec, VariableLengthTowerSpec

START_OF_IMAGE = "<|image>"
IMAGE_TOKEN = "<|image|>"
END_OF_IMAGE = "<image|>"
VIDEO_TOKEN = "<|video|>"
IMAGE_TOKENS = (START_OF_IMAGE, IMAGE_TOKEN, END_OF_IMAGE, VIDEO_TOKEN)
TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
"""The values of `max_soft_tokens` that the model was trained with. An image is resized to fill its budget."""

# transformers' defaults.
_COMMON_DEFAULTS = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_TOWER_DEFAULTS = _COMMON_DEFAULTS | {
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 16,
    "num_key_value_heads": 12,
    "position_embedding_size": 10_240,
}
_UNIFIED_DEFAULTS = _COMMON_DEFAULTS | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
_PROCESSOR_DEFAULTS = {
    "do_normalize": False,
    "image_mean": [0.0, 0.0, 0.0],
    "image_std": [1.0, 1.0, 1.0],
    "max_soft_tokens": 280,
    "resample": 3,
}


def is_unified(checkpoint: Checkpoint) -> bool:
    """Whether the model has no towers, and projects pixels and audio samples straight to embeddings."""
    return str(checkpoint.config["model_type"]).startswith("gemma4_unified")


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the config of the tower, or of a unified model's patch embedder, with defaults filled in."""
    defaults = _UNIFIED_DEFAULTS if is_unified(checkpoint) else _TOWER_DEFAULTS
    return checkpoint.config_section("vision_config", defaults)


def processor_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the checkpoint's image settings with defaults. Raises StartupError for unsupported ones."""
    config = vision_config(checkpoint)
    saved = {name: value for name, value in checkpoint.image_processor_config.items() if value is not None}
    required = {
        "do_rescale": True,
        "do_resize": True,
        "patch_size": config["patch_size"],
        "pooling_kernel_size": config["pooling_kernel_size"],
        "rescale_factor": 1 / 255,
    }
    for name, value in required.items():
        if saved.get(name, value) != value:
            raise StartupError(f"the image processor's {name} is {saved[name]!r}; this model needs {value!r}")
    return {name: saved.get(name, default) for name, default in _PROCESSOR_DEFAULTS.items()}


def check_token_budget(value: Any) -> int:
    """Returns a value of `max_soft_tokens`, or raises ValueError if the model does not take it."""
    if type(value) is not int or value not in TOKEN_BUDGETS:
        budgets = ", ".join(map(str, TOKEN_BUDGETS))
        raise ValueError(f"cannot use max_soft_tokens={value!r:.80}; this model takes one of {budgets}")
    return value


def server_token_budget(checkpoint: Checkpoint) -> int:
    """The `max_soft_tokens` of a request that gives none."""
    settings = {**processor_settings(checkpoint), **checkpoint.processor_overrides}
    try:
        return check_token_budget(settings["max_soft_tokens"])
    except ValueError as error:
        is_flag = "max_soft_tokens" in checkpoint.processor_overrides
        source = "--mm-processor-kwargs" if is_flag else "the image processor's config"
        raise StartupError(f"{source}: {error}") from None


def describe_images(checkpoint: Checkpoint) -> ModalitySpec:
    """Names the image processor and the tower."""
    config = vision_config(checkpoint)
    budget = server_token_budget(checkpoint)
    max_budget = max(TOKEN_BUDGETS)
    processor = f"{__package__}.processor:Gemma4ImageProcessor"
    if is_unified(checkpoint):
        _check_position_table(config, "mm_posemb_size", max_budget)
        embedder = TowerSpec(
            implementation=f"{__package__}.unified_towers:PatchEmbedder",
            weight_prefixes=("embed_vision.",),
            hidden_size=config["mm_embed_dim"],
            required_biases=r"\.patch_dense$",
            max_output_tokens=max_budget,
        )
        return ModalitySpec(processor, embedder)

    _check_position_table(config, "position_embedding_size", max_budget * config["pooling_kernel_size"])
    patches_per_token = config["pooling_kernel_size"] ** 2
    tower = VariableLengthTowerSpec(
        implementation=f"{__package__}.tower:Gemma4VisionTower",
        weight_prefixes=("vision_tower.", "embed_vision."),
        hidden_size=config["hidden_size"],
        max_sequence_length=budget * patches_per_token,
        max_requested_length=max_budget * patches_per_token,
        max_output_tokens=max_budget,
    )
    return ResizableImageSpec(processor, tower, f"{__package__}.cost:photo_costs")


def _check_position_table(config: Mapping[str, Any], name: str, longest_side: int) -> None:
    """Raises ValueError unless the learned positions cover an image that is one token high."""
    if config[name] < longest_side:
        raise ValueError(f"vision_config.{name} must be at least {longest_side}")
