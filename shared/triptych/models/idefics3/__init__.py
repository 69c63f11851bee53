"""Idefics3 and SmolVLM: pictures cut into square tiles, a SigLIP tower and a Llama."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models import llama
from triptych.models.family import Family


def describe(checkpoint: Checkpoint) -> Family:
    text = llama.with_defaults(checkpoint.config["text_config"])
    if text.get("model_type", "llama") != "llama":
        raise StartupError(f"this Idefics3 has a {text['model_type']!r} language model; supported: llama")
    return Family(
        checkpoint,
        vocab_size=text["vocab_size"],
        context_length=text["max_position_embeddings"],
        language_model="triptych.models.idefics3.decoder:load",
        media="image",
        tower="triptych.models.idefics3.tower:Idefics3Tower",
        preprocessor="triptych.models.idefics3.preprocessor:Idefics3Preprocessor",
        tower_prefixes=("model.vision_model.", "model.connector."),
    )
