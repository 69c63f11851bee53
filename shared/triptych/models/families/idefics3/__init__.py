"""Idefics3, SmolVLM and SmolVLM2: images cut into square crops, a SigLIP tower and a Llama."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import Family, ModalitySpec, TowerSpec
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model


def describe(checkpoint: Checkpoint) -> Family:
    """Describes an Idefics3 checkpoint or a `smolvlm` one, which for images differs only in name."""
    config = checkpoint.config_section("text_config", LLAMA_DEFAULTS)
    if config.get("model_type", "llama") != "llama":
        raise StartupError(f"this Idefics3 has a {config['model_type']!r} language model; supported: llama")
    is_tied = bool(config.get("tie_word_embeddings") or checkpoint.config.get("tie_word_embeddings"))
    language_model = llama_model(
        config, llama_layer(config), prefix="model.text_model", tie_word_embeddings=is_tied
    )
    tower = TowerSpec(
        implementation=f"{__name__}.tower:Idefics3Tower",
        weight_prefixes=("model.vision_model.", "model.connector."),
        hidden_size=checkpoint.config_section("vision_config", {}).get("hidden_size", 1152),
        required_biases=r"^model\.vision_model\.",
    )
    image = ModalitySpec(f"{__name__}.processor:Idefics3Processor", tower)
    return Family(checkpoint, language_model, {"image": image})
