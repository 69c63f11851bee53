"""Whisper's audio processor: log-mel features, and the prompt and sampling rules for a window."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from transformers.models.whisper.feature_extraction_whisper import WhisperFeatureExtractor

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError, invalid
from triptych.core.prompt import SpanUse
from triptych.core.sampling import TimestampRule, TokenRule
from triptych.models.languages import language_code
from triptych.models.processing import MediaInputs, MediaItem, float32_bytes
from triptych.models.speech import DecoderPrompt, WindowProcessor

_COMPUTED_PADDING_FRAMES = 6
"""Frames of padding after these are all alike, so they are copied rather than computed."""


class WhisperProcessor(WindowProcessor):
    """Reads the special tokens from the generation config, and wraps transformers' feature extractor."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder, local_files_only=True)
        self.settings = self._extractor.to_dict()
        self.sample_rate = self._extractor.sampling_rate
        self.window_samples = self._extractor.n_samples
        self.num_encoder_tokens = checkpoint.config["max_source_positions"]
        self._context_length = checkpoint.config["max_target_positions"]

        config = checkpoint.generation_config
        self._generation_config = config
        # An English-only model has neither language nor task tokens.
        self._language_token_ids: dict[str, int] = {
            token.strip("<|>"): token_id for token, token_id in config.get("lang_to_id", {}).items()
        }
        try:
            self.eos_token_id = int(np.min(config["eos_token_id"]))
            self._decoder_start_token_id = config["decoder_start_token_id"]
            self._no_timestamps_token_id = config["no_timestamps_token_id"]
            self._task_token_ids = config["task_to_id"] if self._language_token_ids else {}
        except KeyError as error:
            path = checkpoint.folder / "generation_config.json"
            raise StartupError(f"{path} lacks the field {error}") from None
        # Every Whisper vocabulary has these around <|notimestamps|>.
        self._start_of_previous_token_id = self._no_timestamps_token_id - 2
        self.no_speech_token_id = self._no_timestamps_token_id - 1
        self.timestamp_begin = self._no_timestamps_token_id + 1
        other_token_ids = set(range(checkpoint.config["vocab_size"])) - set(self._language_token_ids.values())
        self._only_languages = TokenRule(start=0, end=1, token_ids=tuple(sorted(other_token_ids)))

    def window_item(self, samples: NDArray[np.float32], key: str) -> MediaItem:
        return MediaItem(
            modality="audio",
            key=key,
            num_tokens=self.num_encoder_tokens,
            num_input_bytes=float32_bytes(self._extractor.feature_size, self._extractor.nb_max_frames),
            preprocess=lambda: self._preprocess(samples),
            use=SpanUse.CROSS_ATTEND,
        )

    def resolve_language(self, requested: str, *, translate: bool) -> str:
        if translate and not self._language_token_ids:
            raise invalid("model", "it knows only English, so it cannot translate")
        code = language_code(requested)
        if not code:
            return "" if self._language_token_ids else "en"
        known = list(self._language_token_ids) or ["en"]
        if code not in known:
            raise invalid(
                "language", f"{code[:40]!r} is not one of this model's languages: {', '.join(known)}"
            )
        return code

    def find_language(self, token_ids: Sequence[int]) -> str:
        for code, token_id in self._language_token_ids.items():
            if token_id in token_ids:
                return code
        return ""

    def language_prompt(self) -> DecoderPrompt:
        return DecoderPrompt((self._decoder_start_token_id,), rules=(self._only_languages,), timestamps=None)

    def decoder_prompt(
        self, language: str, *, translate: bool, with_timestamps: bool, previous_token_ids: Sequence[int]
    ) -> DecoderPrompt:
        forced = self._language_and_task_candidates(language, translate)
        if not with_timestamps:
            forced.append((self._no_timestamps_token_id,))
        rules = [
            TokenRule(start=index, end=index + 1, token_ids=candidates, pick_best=True)
            for index, candidates in enumerate(forced)
        ]

        config = self._generation_config
        text_start = len(forced)
        suppressed_first = tuple(config.get("begin_suppress_tokens", ()))
        suppressed = (*config.get("suppress_tokens", ()), self._no_timestamps_token_id)
        rules.append(TokenRule(start=text_start, end=text_start + 1, token_ids=suppressed_first))
        rules.append(TokenRule(start=text_start, end=self._context_length, token_ids=suppressed))

        timestamps = None
        if with_timestamps:
            timestamps = TimestampRule(
                start=text_start,
                eos_token_id=self.eos_token_id,
                timestamp_begin=self.timestamp_begin,
                max_initial_timestamp_index=config.get("max_initial_timestamp_index", 50),
            )

        token_ids = []
        if previous_token_ids:
            max_previous_tokens = self._context_length // 2 - 1
            token_ids = [self._start_of_previous_token_id, *previous_token_ids[-max_previous_tokens:]]
        token_ids.append(self._decoder_start_token_id)
        return DecoderPrompt(token_ids=tuple(token_ids), rules=tuple(rules), timestamps=timestamps)

    def alignment_prefix(self, language: str, *, translate: bool) -> tuple[int, ...]:
        # The language is known by now, so each position has one candidate.
        forced = [token_id for [token_id] in self._language_and_task_candidates(language, translate)]
        return self._decoder_start_token_id, *forced, self._no_timestamps_token_id

    def _language_and_task_candidates(self, language: str, translate: bool) -> list[tuple[int, ...]]:
        """Returns the token ids allowed at each of the output's first positions: language, then task."""
        if not self._language_token_ids:
            return []
        task_token_id = self._task_token_ids["translate" if translate else "transcribe"]
        if language:
            return [(self._language_token_ids[language],), (task_token_id,)]
        return [tuple(self._language_token_ids.values()), (task_token_id,)]

    def _preprocess(self, samples: NDArray[np.float32]) -> MediaInputs:
        """Returns `input_features` of shape [1, num_mel_bins, num_frames], padded to a whole window."""
        hop_length = self._extractor.hop_length
        num_frames = len(samples) // hop_length + _COMPUTED_PADDING_FRAMES
        num_samples = min(num_frames * hop_length, self.window_samples)
        output = self._extractor(samples, sampling_rate=self.sample_rate, max_length=num_samples)
        features = np.asarray(output["input_features"], np.float32)
        num_copied_frames = (self.window_samples - num_samples) // hop_length
        return {"input_features": np.pad(features, ((0, 0), (0, 0), (0, num_copied_frames)), "edge")}
