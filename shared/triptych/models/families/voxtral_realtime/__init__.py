"""Voxtral Realtime: a causal audio tower, whose embeddings are added to every token's."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import KVCacheSpec
from triptych.models.family import Family, ModalitySpec, StreamingTowerSpec
from triptych.models.llama import llama_layer, llama_model

# transformers' defaults, for the fields that a saved config leaves out.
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
    # Versions of transformers have saved "model." here zero, one and two times.
    (r"^language_model\.(model\.)*", "language_model.model."),
)
MAX_TOWER_TOKENS = 128
"""The most tokens in one batch of the tower."""


def audio_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the tower's config, with defaults filled in."""
    return checkpoint.config_section("audio_config", _AUDIO_DEFAULTS)


def delay_steps(tekken: dict[str, Any]) -> int:
    """The number of audio steps by which the text lags. Users tune it by editing tekken.json."""
    try:
        audio = tekken["audio"]
        return round(float(audio["transcription_delay_ms"] * audio["frame_rate"]) / 1000)
    except (KeyError, TypeError):
        raise StartupError("the checkpoint needs a tekken.json with audio.transcription_delay_ms") from None


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Voxtral Realtime checkpoint."""
    checkpoint.set_tensor_renames(_RENAMES)
    config = checkpoint.config_section("text_config", _TEXT_DEFAULTS)
    layer = llama_layer(config, sliding_window=config["sliding_window"] or 0)
    audio = audio_config(checkpoint)
    tower = StreamingTowerSpec(
        implementation=f"{__name__}.tower:VoxtralTower",
        weight_prefixes=("audio_tower.", "multi_modal_projector."),
        hidden_size=audio["hidden_size"],
        required_biases=r"^audio_tower\..*\.([qvo]|down)_proj$",
        kv_cache_spec=KVCacheSpec(
            audio["num_hidden_layers"], audio["num_attention_heads"], audio["head_dim"]
        ),
        max_cached_tokens=audio["sliding_window"] + MAX_TOWER_TOKENS,
    )
    return Family(
        checkpoint,
        llama_model(config, layer, prefix="language_model.model"),
        {"audio": ModalitySpec(f"{__name__}.processor:VoxtralProcessor", tower)},
        language_model_class=f"{__name__}.language_model:VoxtralLanguageModel",
    )
