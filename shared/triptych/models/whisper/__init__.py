"""Whisper: a tower over 30 s of log-mel frames, and a decoder that cross-attends to it."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family


def describe(checkpoint: Checkpoint) -> Family:
    return Family(
        checkpoint,
        vocab_size=checkpoint.config["vocab_size"],
        context_length=checkpoint.config["max_target_positions"],
        language_model="triptych.models.whisper.decoder:load",
        media="audio",
        tower="triptych.models.whisper.tower:WhisperTower",
        preprocessor="triptych.models.whisper.preprocessor:WhisperPreprocessor",
        tower_prefixes=("model.encoder.",),
    )
