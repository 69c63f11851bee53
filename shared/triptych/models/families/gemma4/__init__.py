"""Gemma 4. Its sizes share a language model, and take media with towers or, as `gemma4_unified`, without."""

from dataclasses import replace

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.core.prompt import Modality
from triptych.models.families.gemma4.audio_config import (
    AUDIO_TOKENS,
    describe_conformer_audio,
    describe_unified_audio,
)
from triptych.models.families.gemma4.text_config import describe_language_model, unused_kv_weights
from triptych.models.families.gemma4.vision_config import IMAGE_TOKENS, describe_images, is_unified
from triptych.models.family import Family, ModalitySpec, TokenizerOverrides

# Maps the tensor names that transformers and quantizers have saved to one spelling.
_RENAMES = (
    (r"^model\.", ""),
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^language_model\.(model\.)*", ""),
    (r"\.moe\.experts\.", ".experts."),
    (r"^vision_embedder\.", "embed_vision."),
    (r"^embed_vision\.multimodal_embedder\.", "embed_vision."),
    (r"^(?=embed_tokens|layers\.|norm\.|per_layer_)", "model."),
)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Gemma 4 checkpoint, with whichever modalities its config has."""
    model_type = checkpoint.config["model_type"]
    if model_type.endswith("_assistant"):
        raise StartupError(
            f"{checkpoint.name} is a draft model ({model_type}), which cannot answer by itself; "
            "serve the Gemma 4 that it drafts for"
        )
    checkpoint.set_tensor_renames(_RENAMES)
    language_model = describe_language_model(checkpoint)
    modalities: dict[Modality, ModalitySpec] = {}
    special_tokens: tuple[str, ...] = ()
    if checkpoint.config.get("vision_config") is not None:
        modalities["image"] = describe_images(checkpoint)
        modalities["video"] = ModalitySpec(
            f"{__name__}.video:Gemma4VideoProcessor", modalities["image"].tower
        )
        special_tokens += IMAGE_TOKENS
    else:
        language_model = replace(language_model, max_bidirectional_tokens=0)
    if checkpoint.config.get("audio_config") is not None:
        describe_audio = describe_unified_audio if is_unified(checkpoint) else describe_conformer_audio
        modalities["audio"] = describe_audio(checkpoint)
        special_tokens += AUDIO_TOKENS
    return Family(
        checkpoint,
        language_model,
        modalities,
        TokenizerOverrides(special_tokens=special_tokens),
        ignored_weights=unused_kv_weights(language_model),
        replicated_weights=r"model\.(layers\.\d+\.)?per_layer_",
        language_model_class=f"{__name__}.language_model:Gemma4LanguageModel",
    )
