"""Qwen3-ASR: an audio tower that attends within windows of 8 s, before a Qwen3 language model."""

from collections.abc import Mapping
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.checkpoints.config import ConfigSection, apply_overrides
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.models.family import Family, ModalitySpec, TokenizerOverrides, TowerSpec
from triptych.models.llama import (
    LLAMA_DEFAULTS,
    attention_bias_pattern,
    llama_layer,
    llama_model,
    qwen_windows,
)

TRANSCRIPT_START = "<asr_text>"
"""The token between the language that the model names and its transcript."""
DOWNSAMPLING = 8
"""The factor by which the tower's three convolutions shorten each axis of a spectrogram."""
MAX_SECONDS = 1200
"""The longest audio in one prompt, as in the authors' library."""
_FRAMES_PER_SECOND = 100

_TEXT_DEFAULTS = LLAMA_DEFAULTS | {
    "head_dim": 128,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "max_position_embeddings": 65536,
    "max_window_layers": 28,
    "num_attention_heads": 16,
    "num_hidden_layers": 28,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}
_AUDIO_DEFAULTS = {
    "activation_function": "gelu",
    "d_model": 1024,
    "downsample_hidden_size": 480,
    "encoder_attention_heads": 16,
    "encoder_ffn_dim": 4096,
    "encoder_layers": 24,
    "n_window": 50,
    "n_window_infer": 800,
    "num_mel_bins": 128,
    "output_dim": 3584,
}
# The authors' checkpoints have everything under `thinker`, and the projector within the tower.
_RENAMES = (
    (r"^thinker\.", ""),
    (r"^audio_tower\.proj([12])\.", r"multi_modal_projector.linear_\1."),
    (r"^model\.(audio_tower|multi_modal_projector)\.", r"\1."),
    (r"^model\.language_model\.", "model."),
)


class AudioWindows:
    """How the tower cuts a spectrogram: into chunks that are convolved apart, and windows of attention."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.chunk_frames = int(2 * config["n_window"])
        self.window_frames = int(config["n_window_infer"])
        if self.window_frames % self.chunk_frames:
            raise ValueError(f"n_window_infer must be a multiple of twice n_window, not {self.window_frames}")

    def num_tokens(self, num_frames: int) -> int:
        """The number of embeddings of so many mel frames."""
        num_chunks, num_left_over = divmod(num_frames, self.chunk_frames)
        return num_chunks * cdiv(self.chunk_frames, DOWNSAMPLING) + cdiv(num_left_over, DOWNSAMPLING)


def audio_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the tower's config with defaults."""
    return _config_section(checkpoint, "audio_config", _AUDIO_DEFAULTS)


def _config_section(checkpoint: Checkpoint, name: str, defaults: Mapping[str, Any]) -> ConfigSection:
    """Returns a sub-config from the top level, where transformers has it, or from the authors' nesting."""
    thinker = checkpoint.config.get("thinker_config")
    if not thinker:
        return checkpoint.config_section(name, defaults)
    # A section at the top level can only have come from a flag.
    fields = apply_overrides(thinker[name], checkpoint.config.get(name) or {})
    return ConfigSection(fields, defaults, prefix=f"thinker_config.{name}.")


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a Qwen3-ASR checkpoint, as its authors published it or as transformers converts it."""
    _refuse_forced_aligner(checkpoint)
    checkpoint.set_tensor_renames(_RENAMES)
    config = _config_section(checkpoint, "text_config", _TEXT_DEFAULTS)
    # The authors' config names M-RoPE sections. All three positions are always equal, which is plain RoPE.
    layers = [
        llama_layer(config, sliding_window=window, has_qk_norms=True) for window in qwen_windows(config)
    ]
    language_model = llama_model(
        config,
        layers,
        tie_word_embeddings=bool(checkpoint.config.get("tie_word_embeddings", True)),
        required_biases=attention_bias_pattern(config),
    )

    audio = audio_config(checkpoint)
    if audio["output_dim"] != config["hidden_size"]:
        raise ValueError(f"the tower's output_dim, {audio['output_dim']}, is not the text's hidden_size")
    windows = AudioWindows(audio)
    tower = TowerSpec(
        implementation=f"{__name__}.tower:Qwen3AsrTower",
        weight_prefixes=("audio_tower.", "multi_modal_projector."),
        hidden_size=audio["d_model"],
        required_biases=r"^(?!audio_tower\.conv_out$)",
        max_sequence_length=windows.num_tokens(windows.window_frames),
        max_output_tokens=windows.num_tokens(MAX_SECONDS * _FRAMES_PER_SECOND),
    )
    return Family(
        checkpoint,
        language_model,
        {"audio": ModalitySpec(f"{__name__}.processor:Qwen3AsrProcessor", tower)},
        TokenizerOverrides(task_tokens=(TRANSCRIPT_START,)),
    )


def _refuse_forced_aligner(checkpoint: Checkpoint) -> None:
    """Raises StartupError for Qwen3-ForcedAligner, which has the same `model_type` and another head."""
    thinker = checkpoint.config.get("thinker_config") or {}
    architectures = checkpoint.config.get("architectures") or ()
    if thinker.get("classify_num") or "Qwen3ASRForTokenClassification" in architectures:
        raise StartupError(
            f"{checkpoint.repo_id or checkpoint.name} is a forced aligner, which times a given text and "
            "cannot transcribe; serve a Qwen3-ASR checkpoint, such as Qwen/Qwen3-ASR-0.6B"
        )
