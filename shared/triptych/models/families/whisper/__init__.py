"""Whisper: a tower over 30 s of log-mel frames, and a decoder that cross-attends to it."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family
from triptych.models.text_config import TextConfig


def describe(checkpoint: Checkpoint) -> Family:
    config = checkpoint.config_section("", {})
    hidden, heads = config["d_model"], config["decoder_attention_heads"]
    text = TextConfig(
        config["vocab_size"],
        config["max_target_positions"],
        config["decoder_layers"],
        hidden,
        config["decoder_ffn_dim"],
        heads,
        heads,
        hidden // heads,
        head="proj_out",
        cross_length=config["max_source_positions"],
    )
    return Family(
        checkpoint,
        text,
        tower_width=hidden,
        language_model="triptych.models.families.whisper.decoder:load",
        media="audio",
        tower="triptych.models.families.whisper.tower:WhisperTower",
        preprocessor="triptych.models.families.whisper.processor:WhisperProcessor",
        biased=r"^model\.(?!.*k_proj$)",
        tower_prefixes=("model.encoder.",),
    )
