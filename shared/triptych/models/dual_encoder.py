"""Describes a model like CLIP, whose text tower and image tower embed into one space."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family, ModalitySpec, TowerSpec
from triptych.models.pooling import PoolerSpec
from triptych.models.specs import LanguageModelSpec


def describe_dual_encoder(
    checkpoint: Checkpoint,
    text: Mapping[str, Any],
    vision: Mapping[str, Any],
    *,
    width: int,
    num_patches: int,
    text_tower: str,
    image_tower: str,
    processor: str,
) -> Family:
    """Returns the family for the two towers' configs, the embeddings' width and three `module:name`s."""
    context_length = text["max_position_embeddings"]
    image_spec = TowerSpec(
        implementation=image_tower,
        weight_prefixes=("vision_model.", "visual_projection."),
        hidden_size=vision["hidden_size"],
        required_biases=r"^vision_model\.",
        max_sequence_length=num_patches,
        max_output_tokens=1,
    )
    text_spec = TowerSpec(
        implementation=text_tower,
        weight_prefixes=("text_model.", "text_projection."),
        hidden_size=text["hidden_size"],
        required_biases=r"^text_model\.",
        max_sequence_length=context_length,
    )
    return Family(
        checkpoint,
        LanguageModelSpec.without_layers(text["vocab_size"], width, context_length),
        {"image": ModalitySpec(processor, image_spec)},
        ignored_weights=r"^logit_(scale|bias)$",
        pooler=PoolerSpec(normalize=True),
        text_tower=text_spec,
    )
