"""Idefics3 and SmolVLM: pictures cut into square tiles, a SigLIP tower and a Llama."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import Family
from triptych.models.text_config import LLAMA_DEFAULTS, TextConfig


def describe(checkpoint: Checkpoint) -> Family:
    text, vision = (
        checkpoint.config_section("text_config", LLAMA_DEFAULTS),
        checkpoint.config_section("vision_config", {}),
    )
    if text.get("model_type", "llama") != "llama":
        raise StartupError(f"this Idefics3 has a {text['model_type']!r} language model; supported: llama")
    may_tie = bool(text.get("tie_word_embeddings") or checkpoint.config.get("tie_word_embeddings"))
    return Family(
        checkpoint,
        TextConfig.like_llama(text, body="model.text_model", may_tie=may_tie),
        media="image",
        tower="triptych.models.families.idefics3.tower:Idefics3Tower",
        preprocessor="triptych.models.families.idefics3.processor:Idefics3Processor",
        biased=r"^model\.vision_model\.",
        tower_prefixes=("model.vision_model.", "model.connector."),
        tower_width=vision.get("hidden_size", 1152),
    )
