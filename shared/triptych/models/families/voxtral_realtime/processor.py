"""Voxtral Realtime's audio processor: log-mel features a step at a time, and the model's padding."""

import numpy as np
from numpy.typing import NDArray
from transformers.models.voxtral_realtime.feature_extraction_voxtral_realtime import (
    VoxtralRealtimeFeatureExtractor,
)

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.families.voxtral_realtime import delay_steps
from triptych.models.speech import StreamProcessor

_LAST_WORD_STEPS = 10
"""The steps of silence that the authors add after the delay, to leave room for the last word's tokens."""


class VoxtralProcessor(StreamProcessor):
    """Reads the prompt and the padding from tekken.json, and wraps transformers' feature extractor."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        extractor = VoxtralRealtimeFeatureExtractor.from_pretrained(checkpoint.folder, local_files_only=True)
        self._extractor = extractor
        tekken = checkpoint.read_json("tekken.json")
        num_delay_steps = delay_steps(tekken)
        try:
            special_token_ids = {token["token_str"]: token["rank"] for token in tekken["special_tokens"]}
            self.left_pad_steps = tekken["audio"]["streaming_n_left_pad_tokens"]
            bos_token_id = special_token_ids["<s>"]
            pad_token_id = special_token_ids["[STREAMING_PAD]"]
        except KeyError as error:
            raise StartupError(f"{checkpoint.folder / 'tekken.json'} lacks {error}") from None
        self.prompt_token_ids = (bos_token_id,) + (pad_token_id,) * (self.left_pad_steps + num_delay_steps)
        # The authors pad one step more, on whose embedding no token depends.
        self.right_pad_steps = num_delay_steps + _LAST_WORD_STEPS
        self.sample_rate = extractor.sampling_rate
        self.step_samples = extractor.hop_length * checkpoint.config.get("audio_length_per_tok", 8)
        self.left_context_samples = extractor.n_fft // 2
        self.right_context_samples = extractor.n_fft // 2 - extractor.hop_length

    def step_features(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        # The extractor drops its last frame.
        padded = np.pad(samples, (0, self._extractor.hop_length))
        output = self._extractor(padded, sampling_rate=self.sample_rate, center=False)
        return np.asarray(output["input_features"][0], np.float32).T
