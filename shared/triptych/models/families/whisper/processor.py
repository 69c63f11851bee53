"""Log-mel features, and the tokens and rules that make Whisper transcribe."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.models.whisper.feature_extraction_whisper import WhisperFeatureExtractor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError, invalid
from triptych.core.sampling import TimestampRule, TokenRule
from triptych.models.languages import language_code
from triptych.models.speech import Opening


class WhisperProcessor:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder, local_files_only=True)
        self.settings: Mapping[str, Any] = self._extractor.to_dict()
        self.sample_rate: int = self._extractor.sampling_rate
        self.window_samples: int = self._extractor.n_samples
        self.rows: int = checkpoint.config["max_source_positions"]
        self._context_length = checkpoint.config["max_target_positions"]

        self._generation = generation = checkpoint.generation_config
        self._languages = {
            name.strip("<|>"): token for name, token in generation.get("lang_to_id", {}).items()
        }
        try:
            self.first_control_token: int = int(np.min(generation["eos_token_id"]))
            self._start, self._untimed = (
                generation["decoder_start_token_id"],
                generation["no_timestamps_token_id"],
            )
            self._tasks = generation["task_to_id"] if self._languages else {}
        except KeyError as error:
            raise StartupError(
                f"{checkpoint.folder / 'generation_config.json'} lacks the field {error}"
            ) from None
        # Every Whisper vocabulary has these around the token that turns timestamps off.
        self._context_token = self._untimed - 2
        self.no_speech_token: int = self._untimed - 1
        self.first_timestamp: int = self._untimed + 1

    def tiles(self, window: NDArray[np.float32]) -> NDArray[np.float32]:
        # Frames of the padding are all alike, so only the first few are computed.
        hop = self._extractor.hop_length
        length = min((len(window) // hop + 6) * hop, self.window_samples)
        features = self._extractor(window, sampling_rate=self.sample_rate, max_length=length)[
            "input_features"
        ]
        padding = (self.window_samples - length) // hop
        return np.pad(np.asarray(features, np.float32), ((0, 0), (0, 0), (0, padding)), "edge")

    def language(self, asked: str, translate: bool) -> str:
        if translate and not self._languages:
            raise invalid("model", "it knows only English, so it cannot translate")
        if not (code := language_code(asked)):
            return "" if self._languages else "en"
        if code not in (known := self._languages or ["en"]):
            raise invalid(
                "language", f"{code[:40]!r} is not one of this model's languages: {', '.join(known)}"
            )
        return code

    def language_among(self, token_ids: Sequence[int]) -> str:
        return next((code for code, token in self._languages.items() if token in token_ids), "")

    def opening(self, language: str, translate: bool, timed: bool, context: Sequence[int]) -> Opening:
        choices = self._choices(language, translate) + ([] if timed else [(self._untimed,)])
        text, generation = len(choices), self._generation
        rules = (
            *(TokenRule(index, index + 1, tokens, pick_best=True) for index, tokens in enumerate(choices)),
            TokenRule(text, text + 1, tuple(generation.get("begin_suppress_tokens", ()))),
            TokenRule(text, self._context_length, (*generation.get("suppress_tokens", ()), self._untimed)),
        )
        max_initial_timestamp_index = generation.get("max_initial_timestamp_index", 50)
        timestamps = TimestampRule(
            text, self.first_control_token, self.first_timestamp, max_initial_timestamp_index
        )
        before = (self._context_token, *context[1 - self._context_length // 2 :]) if context else ()
        return Opening((*before, self._start), rules, timestamps if timed else None)

    def alignment_opening(self, language: str, translate: bool) -> tuple[int, ...]:
        return self._start, *(token for [token] in self._choices(language, translate)), self._untimed

    def _choices(self, language: str, translate: bool) -> list[tuple[int, ...]]:
        """The output opens with one token from each."""
        if not self._languages:
            return []
        languages = (self._languages[language],) if language else tuple(self._languages.values())
        return [languages, (self._tasks["translate" if translate else "transcribe"],)]
