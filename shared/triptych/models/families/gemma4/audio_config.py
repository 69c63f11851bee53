"""How Gemma 4 takes audio: its tokens and limits, and the processor and tower that a config implies."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.kv_cache_spec import cdiv
from triptych.models.family import ModalitySpec, TowerSpec

START_OF_AUDIO = "<|audio>"
AUDIO_TOKEN = "<|audio|>"
END_OF_AUDIO = "<audio|>"
AUDIO_TOKENS = (START_OF_AUDIO, AUDIO_TOKEN, END_OF_AUDIO)
SAMPLE_RATE = 16_000
MAX_SECONDS = 30
"""The longest clip, which makes the 750 tokens of the processor's `audio_seq_length`."""

_UNIFIED_DEFAULTS = {"audio_embed_dim": 640, "rms_norm_eps": 1e-6}


def unified_audio_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the audio config of a model without towers, with defaults filled in."""
    return checkpoint.config_section("audio_config", _UNIFIED_DEFAULTS)


def samples_per_frame(checkpoint: Checkpoint) -> int:
    """The number of samples that a model without towers makes one token of."""
    size: int = unified_audio_config(checkpoint)["audio_embed_dim"]
    return size


def describe_unified_audio(checkpoint: Checkpoint) -> ModalitySpec:
    """Names the audio processor and the embedder of a model without towers."""
    frame_size = samples_per_frame(checkpoint)
    embedder = TowerSpec(
        implementation=f"{__package__}.unified_towers:FrameEmbedder",
        weight_prefixes=("embed_audio.",),
        hidden_size=frame_size,
        max_output_tokens=cdiv(MAX_SECONDS * SAMPLE_RATE, frame_size),
    )
    return ModalitySpec(f"{__package__}.unified_audio:UnifiedAudioProcessor", embedder)
