"""How Gemma 4 takes audio: its tokens and limits, and the processor and tower that a config implies."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.models.family import ModalitySpec, TowerSpec

START_OF_AUDIO = "<|audio>"
AUDIO_TOKEN = "<|audio|>"
END_OF_AUDIO = "<audio|>"
AUDIO_TOKENS = (START_OF_AUDIO, AUDIO_TOKEN, END_OF_AUDIO)
SAMPLE_RATE = 16_000
MAX_SECONDS = 30
"""The longest clip, which makes the 750 tokens of the processor's `audio_seq_length`."""
MAX_TOKENS = 750
FRAMES_PER_TOKEN = 4
"""The spectrogram frames, of 10 ms each, that the conformer's two strided convolutions make one token of."""

_CONFORMER_DEFAULTS = {
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_context_right": 0,
    "attention_logit_cap": 50.0,
    "conv_kernel_size": 5,
    "gradient_clipping": 1e10,
    "hidden_act": "silu",
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_hidden_layers": 12,
    "output_proj_dims": 1536,
    "residual_weight": 0.5,
    "rms_norm_eps": 1e-6,
    "subsampling_conv_channels": (128, 32),
    "use_clipped_linears": True,
}
_UNIFIED_DEFAULTS = {"audio_embed_dim": 640, "rms_norm_eps": 1e-6}


def conformer_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the audio tower's config, with defaults filled in."""
    return checkpoint.config_section("audio_config", _CONFORMER_DEFAULTS)


def read_feature_extractor(checkpoint: Checkpoint, needed: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a checkpoint's saved feature extractor settings. Raises if any contradicts `needed`."""
    saved = checkpoint.read_json("processor_config.json").get("feature_extractor") or {}
    for name, value in needed.items():
        if saved.get(name, value) != value:
            raise StartupError(f"the feature extractor's {name} is {saved[name]!r}; this model needs {value}")
    return saved


def feature_extractor_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the settings of the spectrogram that a model with an audio tower takes."""
    needed = {
        "feature_size": conformer_config(checkpoint)["subsampling_conv_channels"][0],
        "sampling_rate": SAMPLE_RATE,
        "hop_length": SAMPLE_RATE * MAX_SECONDS // (MAX_TOKENS * FRAMES_PER_TOKEN),
    }
    saved = read_feature_extractor(checkpoint, needed)
    # Dither is random noise for training, and would give one file different embeddings.
    return {**saved, **needed, "dither": 0.0}


def describe_conformer_audio(checkpoint: Checkpoint) -> ModalitySpec:
    """Names the audio processor and the tower of a model with towers."""
    config = conformer_config(checkpoint)
    supported = {
        "hidden_act": "silu",
        "attention_context_right": 0,
        # At any other length, transformers gives each token the key of the wrong distance.
        "attention_context_left": config["attention_chunk_size"] + 1,
    }
    for name, value in supported.items():
        if config[name] != value:
            raise StartupError(f"config.json has audio_config.{name} = {config[name]!r}; supported: {value}")
    if config["hidden_size"] % config["num_attention_heads"]:
        raise ValueError("audio_config.num_attention_heads must divide its hidden_size")
    feature_extractor_config(checkpoint)
    tower = TowerSpec(
        implementation=f"{__package__}.audio_tower:Gemma4AudioTower",
        weight_prefixes=("audio_tower.", "embed_audio."),
        hidden_size=config["hidden_size"],
        required_biases=r"\.output_proj$",
        max_sequence_length=MAX_TOKENS,
        max_output_tokens=MAX_TOKENS,
    )
    return ModalitySpec(f"{__package__}.audio_processor:Gemma4AudioProcessor", tower)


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
    return ModalitySpec(f"{__package__}.audio_processor:UnifiedAudioProcessor", embedder)
