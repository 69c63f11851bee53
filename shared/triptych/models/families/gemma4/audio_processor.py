"""Gemma 4's audio processors: a spectrogram for the tower, or raw samples for a model without one."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.models.gemma4.feature_extraction_gemma4 import Gemma4AudioFeatureExtractor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.kv_cache_spec import cdiv
from triptych.models.families.gemma4.audio_config import (
    AUDIO_TOKEN,
    END_OF_AUDIO,
    FRAMES_PER_TOKEN,
    MAX_SECONDS,
    SAMPLE_RATE,
    START_OF_AUDIO,
    feature_extractor_config,
    read_feature_extractor,
    samples_per_frame,
)
from triptych.models.processing import (
    AudioAttachment,
    AudioProcessor,
    MediaItem,
    MediaLayout,
    ProcessorOptions,
    float32_bytes,
)


class _BaseAudioProcessor(AudioProcessor):
    """Makes one item of an attachment, whose "input_features" a subclass computes."""

    placeholder_token = AUDIO_TOKEN
    embed_token = AUDIO_TOKEN
    override_names = ()
    sample_rate = SAMPLE_RATE
    max_seconds = MAX_SECONDS

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        if overrides:
            raise ValueError(f"cannot use {next(iter(overrides))[:40]}; this model takes none for audio")
        return {}

    def _layout(
        self, audio: AudioAttachment, options: ProcessorOptions, num_tokens: int, shape: tuple[int, ...]
    ) -> MediaLayout:
        """Returns the layout of a clip whose features have this shape."""
        item = MediaItem(
            modality="audio",
            key=audio.cache_key(options),
            num_tokens=num_tokens,
            num_input_bytes=float32_bytes(*shape),
            preprocess=lambda: {"input_features": self._features(audio.decode(SAMPLE_RATE))},
        )
        return MediaLayout(f"{START_OF_AUDIO}{AUDIO_TOKEN * num_tokens}{END_OF_AUDIO}", (item,))

    @abstractmethod
    def _features(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the tower's input for a clip."""


class Gemma4AudioProcessor(_BaseAudioProcessor):
    """Gives the tower a log-mel spectrogram of [1, num_frames, num_mel_bins]."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._extractor: Any = Gemma4AudioFeatureExtractor.from_dict(feature_extractor_config(checkpoint))
        self.settings = feature_extractor_config(checkpoint)

    def layout(self, audio: AudioAttachment, options: ProcessorOptions) -> MediaLayout:
        extractor = self._extractor
        # The extractor puts half a frame of silence first, and needs one sample after each frame.
        num_samples = extractor.frame_length // 2 + audio.count_samples(SAMPLE_RATE)
        num_frames = max(cdiv(num_samples - extractor.frame_length, extractor.hop_length), 0)
        return self._layout(
            audio, options, cdiv(num_frames, FRAMES_PER_TOKEN), (num_frames, extractor.feature_size)
        )

    def _features(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        output = self._extractor([samples], truncation=False, pad_to_multiple_of=None)
        return np.asarray(output["input_features"], np.float32)


class UnifiedAudioProcessor(_BaseAudioProcessor):
    """Gives the embedder samples of [num_frames, frame_size]. The last frame is padded with silence."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._frame_size = int(samples_per_frame(checkpoint))
        self.settings: Mapping[str, Any] = {
            "audio_samples_per_token": self._frame_size,
            "sampling_rate": SAMPLE_RATE,
        }
        read_feature_extractor(checkpoint, needed=self.settings)

    def layout(self, audio: AudioAttachment, options: ProcessorOptions) -> MediaLayout:
        num_frames = cdiv(audio.count_samples(SAMPLE_RATE), self._frame_size)
        return self._layout(audio, options, num_frames, (num_frames, self._frame_size))

    def _features(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        padded = np.pad(samples, (0, -len(samples) % self._frame_size))
        return padded.reshape(-1, self._frame_size)
