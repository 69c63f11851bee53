"""Log-mel features a step at a time, and the padding that the model was trained with."""

import numpy as np
from numpy.typing import NDArray
from transformers.models.voxtral_realtime.feature_extraction_voxtral_realtime import (
    VoxtralRealtimeFeatureExtractor,
)

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.families.voxtral_realtime import delay_steps

_LAST_WORD_STEPS = 10
"""The room that the authors leave after the delay, for the last word's tokens."""


class VoxtralProcessor:
    def __init__(self, checkpoint: Checkpoint) -> None:
        extractor = VoxtralRealtimeFeatureExtractor.from_pretrained(checkpoint.folder, local_files_only=True)
        self._extractor, tekken = extractor, checkpoint.read_json("tekken.json")
        delay = delay_steps(tekken)
        try:
            controls = {each["token_str"]: each["rank"] for each in tekken["special_tokens"]}
            before = tekken["audio"]["streaming_n_left_pad_tokens"]
            self.prompt_ids: tuple[int, ...] = (
                controls["<s>"],
                *[controls["[STREAMING_PAD]"]] * (before + delay),
            )
        except KeyError as error:
            raise StartupError(f"{checkpoint.folder / 'tekken.json'} lacks {error}") from None
        # The authors pad one step more, whose embedding no token depends on.
        self.silent_steps: tuple[int, int] = (before, delay + _LAST_WORD_STEPS)
        self.sample_rate: int = extractor.sampling_rate
        self.step_samples: int = extractor.hop_length * checkpoint.config.get("audio_length_per_tok", 8)
        self.margins: tuple[int, int] = (extractor.n_fft // 2, extractor.n_fft // 2 - extractor.hop_length)

    def tile(self, step: NDArray[np.float32]) -> NDArray[np.float32]:
        # The extractor drops its last frame.
        padded = np.pad(step, (0, self._extractor.hop_length))
        features = self._extractor(padded, sampling_rate=self.sample_rate, center=False)["input_features"]
        return np.asarray(features[0], np.float32).T
