"""Voxtral Realtime: a causal tower, and a language model that adds its embedding at every position."""

from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import Family
from triptych.models.text_config import TextConfig

# Those of transformers, for the fields that a saved config leaves out.
_TEXT_DEFAULTS = {
    "head_dim": 128,
    "hidden_act": "silu",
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
_RENAMES = (
    (r"^model\.", ""),
    (r"^language_model\.lm_head", "lm_head"),
    # Versions of transformers have saved none, one and two of these.
    (r"^language_model\.(model\.)*", "language_model.model."),
)
MAX_TOWER_ROWS = 128


def audio_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.config_section("audio_config", _AUDIO_DEFAULTS)


def delay_steps(tekken: dict[str, Any]) -> int:
    """How far the text lags the audio. Users tune it by editing tekken.json."""
    try:
        return round(float(tekken["audio"]["transcription_delay_ms"] * tekken["audio"]["frame_rate"]) / 1000)
    except (KeyError, TypeError):
        raise StartupError("the checkpoint needs a tekken.json with audio.transcription_delay_ms") from None


def describe(checkpoint: Checkpoint) -> Family:
    checkpoint.rename(_RENAMES)
    text, audio = checkpoint.config_section("text_config", _TEXT_DEFAULTS), audio_config(checkpoint)
    row_values = 2 * audio["num_hidden_layers"] * audio["num_attention_heads"] * audio["head_dim"]
    return Family(
        checkpoint,
        TextConfig.like_llama(text, body="language_model.model", window=text["sliding_window"] or 0),
        language_model="triptych.models.families.voxtral_realtime.decoder:load",
        media="audio",
        tower="triptych.models.families.voxtral_realtime.tower:VoxtralTower",
        preprocessor="triptych.models.families.voxtral_realtime.processor:VoxtralProcessor",
        biased=r"^audio_tower\..*\.([qvo]|down)_proj$",
        tower_prefixes=("audio_tower.", "multi_modal_projector."),
        tower_width=audio["hidden_size"],
        stream_values=row_values,
        stream_rows=audio["sliding_window"] + MAX_TOWER_ROWS,
    )
