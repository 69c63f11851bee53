"""Voxtral Realtime: a causal tower, and a language model that adds its embedding at every position."""

from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import Family

# Those of transformers, for the fields that a saved config leaves out.
_TEXT_DEFAULTS = {
    "head_dim": 128,
    "hidden_size": 3072,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_hidden_layers": 26,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": 8192,
    "tie_word_embeddings": True,
    "vocab_size": 131072,
}
_AUDIO_DEFAULTS = {
    "head_dim": 64,
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_mel_bins": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": 750,
}
MAX_TOWER_ROWS = 128


def text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return _TEXT_DEFAULTS | dict(checkpoint.config["text_config"])


def audio_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return _AUDIO_DEFAULTS | dict(checkpoint.config["audio_config"])


def delay_steps(tekken: dict[str, Any]) -> int:
    """How far the text lags the audio. Users tune it by editing tekken.json."""
    try:
        return round(float(tekken["audio"]["transcription_delay_ms"] * tekken["audio"]["frame_rate"]) / 1000)
    except (KeyError, TypeError):
        raise StartupError("the checkpoint needs a tekken.json with audio.transcription_delay_ms") from None


def describe(checkpoint: Checkpoint) -> Family:
    text, audio = text_config(checkpoint), audio_config(checkpoint)
    row_values = 2 * audio["num_hidden_layers"] * audio["num_attention_heads"] * audio["head_dim"]
    return Family(
        checkpoint,
        vocab_size=text["vocab_size"],
        context_length=text["max_position_embeddings"],
        language_model="triptych.models.voxtral_realtime.decoder:load",
        media="audio",
        tower="triptych.models.voxtral_realtime.tower:VoxtralTower",
        preprocessor="triptych.models.voxtral_realtime.preprocessor:VoxtralPreprocessor",
        tower_prefixes=("audio_tower.", "multi_modal_projector."),
        stream_values=row_values * (audio["sliding_window"] + 2 * MAX_TOWER_ROWS),
    )
