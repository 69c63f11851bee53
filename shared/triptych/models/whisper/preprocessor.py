"""Log-mel features, and the tokens and rules that make Whisper transcribe."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.models.whisper.feature_extraction_whisper import WhisperFeatureExtractor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError, invalid
from triptych.core.sampling import TokenRule
from triptych.models.family import SpeechTask


class WhisperPreprocessor:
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
            self._start = generation["decoder_start_token_id"]
            transcribe = [generation["task_to_id"]["transcribe"]] if self._languages else []
            self._after_language = (*transcribe, generation["no_timestamps_token_id"])
        except KeyError as error:
            raise StartupError(
                f"{checkpoint.folder / 'generation_config.json'} lacks the field {error}"
            ) from None

    def tiles(self, window: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.asarray(
            self._extractor(window, sampling_rate=self.sample_rate)["input_features"], np.float32
        )

    def task(self, language: str | None) -> SpeechTask:
        if language is None and self._languages:
            prompt = (self._start,)
            choices = [tuple(self._languages.values()), *((token,) for token in self._after_language)]
            return SpeechTask(prompt, self._rules(choices))
        return SpeechTask(
            (self._start, *self._language_tokens(language), *self._after_language), self._rules([])
        )

    def language_among(self, token_ids: tuple[int, ...]) -> str | None:
        if not self._languages:
            return "en"
        return next((code for code, token in self._languages.items() if token in token_ids), None)

    def _language_tokens(self, language: str | None) -> tuple[int, ...]:
        name = (language or "en").strip().lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code in self._languages:
            return (self._languages[code],)
        if code == "en":
            return ()
        known = ", ".join(self._languages) or "en"
        raise invalid("language", f"{name[:40]!r} is not one of this model's languages: {known}")

    def _rules(self, choices: list[tuple[int, ...]]) -> tuple[TokenRule, ...]:
        """The output opens with one token from each of `choices`; the text follows."""
        text = len(choices)
        return (
            *(TokenRule(index, index + 1, tokens, choose=True) for index, tokens in enumerate(choices)),
            TokenRule(text, text + 1, tuple(self._generation.get("begin_suppress_tokens", ()))),
            TokenRule(text, self._context_length, tuple(self._generation.get("suppress_tokens", ()))),
        )
