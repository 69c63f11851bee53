"""How `gemma4_unified` takes audio: each token is a frame of raw samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.models.families.gemma4.audio_config import (
    AUDIO_TOKEN,
    END_OF_AUDIO,
    MAX_SECONDS,
    SAMPLE_RATE,
    START_OF_AUDIO,
    samples_per_frame,
)
from triptych.models.processing import (
    AudioAttachment,
    AudioProcessor,
    MediaInputs,
    MediaItem,
    MediaLayout,
    ProcessorOptions,
    float32_bytes,
)


class UnifiedAudioProcessor(AudioProcessor):
    """Makes one item of an attachment, whose last frame is padded with silence."""

    placeholder_token = AUDIO_TOKEN
    embed_token = AUDIO_TOKEN
    override_names = ()
    sample_rate = SAMPLE_RATE
    max_seconds = MAX_SECONDS

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._frame_size = int(samples_per_frame(checkpoint))
        self.settings: Mapping[str, Any] = {
            "audio_samples_per_token": self._frame_size,
            "sampling_rate": SAMPLE_RATE,
        }
        saved = checkpoint.read_json("processor_config.json").get("feature_extractor") or {}
        for name, value in self.settings.items():
            if saved.get(name, value) != value:
                raise StartupError(
                    f"the feature extractor's {name} is {saved[name]!r}; this model needs {value}"
                )

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        if overrides:
            raise ValueError(f"cannot use {next(iter(overrides))[:40]}; this model takes none for audio")
        return {}

    def layout(self, audio: AudioAttachment, options: ProcessorOptions) -> MediaLayout:
        num_frames = cdiv(audio.count_samples(SAMPLE_RATE), self._frame_size)
        item = MediaItem(
            modality="audio",
            key=audio.cache_key(options),
            num_tokens=num_frames,
            num_input_bytes=float32_bytes(num_frames, self._frame_size),
            preprocess=lambda: self._preprocess(audio),
        )
        return MediaLayout(f"{START_OF_AUDIO}{AUDIO_TOKEN * num_frames}{END_OF_AUDIO}", (item,))

    def _preprocess(self, audio: AudioAttachment) -> MediaInputs:
        """Returns `input_features` of shape [num_frames, frame_size]."""
        samples = audio.decode(SAMPLE_RATE)
        padded = np.pad(samples, (0, -len(samples) % self._frame_size))
        return {"input_features": padded.reshape(-1, self._frame_size)}
