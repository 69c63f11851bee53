"""Qwen3-ASR's audio processor: log-mel windows, the prompt of a transcription, and its answer's headers."""

import re
from typing import Any, cast

import numpy as np
from transformers.models.qwen3_asr.feature_extraction_qwen3_asr import Qwen3ASRFeatureExtractor
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.models.families.qwen3_asr import MAX_SECONDS, TRANSCRIPT_START, AudioWindows, audio_config
from triptych.models.languages import language_code
from triptych.models.processing import (
    AudioAttachment,
    MediaInputs,
    MediaItem,
    MediaLayout,
    ProcessorOptions,
    float32_bytes,
)
from triptych.models.speech import AnswerHeader, AudioClipProcessor

_AUDIO_PAD = "<|audio_pad|>"
_NO_LANGUAGE = "None"
"""The language that the model names if nobody speaks."""


class Qwen3AsrProcessor(AudioClipProcessor):
    """Makes one item of a whole attachment, since its spectrogram is clipped relative to its loudest part."""

    placeholder_token = _AUDIO_PAD
    embed_token = _AUDIO_PAD
    override_names = ()
    max_seconds = MAX_SECONDS

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = audio_config(checkpoint)
        self._windows = AudioWindows(config)
        # The authors' file names Whisper's extractor, which has the same fields and spectrogram.
        saved = checkpoint.read_json("processor_config.json").get("feature_extractor")
        saved = saved or checkpoint.read_json("preprocessor_config.json")
        # Dither is random noise for training, and would give one file different embeddings.
        self._extractor = cast(Any, Qwen3ASRFeatureExtractor.from_dict(saved | {"dither": 0.0}))
        if self._extractor.feature_size != config["num_mel_bins"]:
            raise StartupError(
                f"the feature extractor in {checkpoint.name} makes {self._extractor.feature_size} mel "
                f"bins, and config.json has num_mel_bins = {config['num_mel_bins']}"
            )
        self.settings = self._extractor.to_dict()
        self.sample_rate = self._extractor.sampling_rate
        self.tokens_per_second = self._windows.num_tokens(self.sample_rate // self._extractor.hop_length)

        # A fine-tune may list further languages.
        names = [*LANGUAGE_CODE_TO_NAME.values(), *(checkpoint.config.get("support_languages") or ())]
        self.languages = {language_code(name): name for name in names}
        self._header_pattern = _header_pattern([*names, _NO_LANGUAGE])

    def resolve_options(
        self, overrides: ProcessorOptions, *, low_detail: bool, num_attachments: int
    ) -> ProcessorOptions:
        if overrides:
            raise ValueError(f"cannot use {next(iter(overrides))[:40]}; this model takes none")
        return {}

    def layout(self, audio: AudioAttachment, options: ProcessorOptions) -> MediaLayout:
        # The extractor pads a very short clip with silence.
        num_samples = max(audio.count_samples(self.sample_rate), self._extractor.min_length)
        num_frames = num_samples // self._extractor.hop_length
        num_windows = cdiv(num_frames, self._windows.window_frames)
        values_per_window = self._windows.window_frames * self._extractor.feature_size + 1
        item = MediaItem(
            modality="audio",
            key=audio.cache_key(options),
            num_tokens=self._windows.num_tokens(num_frames),
            num_input_bytes=float32_bytes(num_windows, values_per_window),
            preprocess=lambda: self._preprocess(audio),
        )
        return MediaLayout(_AUDIO_PAD * item.num_tokens, (item,))

    def transcription_prompt(self, context: str, language: str) -> str:
        # The published tokenizer does not make this token special, so escaping has left it whole.
        context = context.replace(TRANSCRIPT_START, " ")
        header = f"language {self.languages[language]}{TRANSCRIPT_START}" if language else ""
        return (
            f"<|im_start|>system\n{context}<|im_end|>\n"
            f"<|im_start|>user\n<|audio_start|>{_AUDIO_PAD}<|audio_end|><|im_end|>\n"
            f"<|im_start|>assistant\n{header}"
        )

    def find_headers(self, answer: str) -> list[AnswerHeader]:
        headers = []
        for match in self._header_pattern.finditer(answer):
            words = re.findall(r"\w+", match[0].partition("<")[0])
            codes = [code for code in map(language_code, words) if code in self.languages]
            headers.append(AnswerHeader(match.start(), match.end(), codes[0] if codes else ""))
        return headers

    def _preprocess(self, audio: AudioAttachment) -> MediaInputs:
        """Returns the tensors that `Qwen3AsrTower` takes."""
        samples = audio.decode(self.sample_rate)
        output = self._extractor(samples, sampling_rate=self.sample_rate, padding="longest", n_window=0)
        frames = np.asarray(output["input_features"][0], np.float32).T
        window_frames = self._windows.window_frames
        num_padding_frames = np.zeros((cdiv(len(frames), window_frames), 1), np.float32)
        num_padding_frames[-1] = -len(frames) % window_frames
        windows = np.zeros((len(num_padding_frames), window_frames, frames.shape[1]), np.float32)
        windows.reshape(-1, frames.shape[1])[: len(frames)] = frames
        return {"input_features": windows, "num_padding_frames": num_padding_frames}


def _header_pattern(language_names: list[str]) -> re.Pattern[str]:
    """Returns a regex for `language NAME<asr_text>` and the space around it, whole or damaged."""
    name = "|".join(map(re.escape, language_names))
    unfinished_marker = "|".join(TRANSCRIPT_START[:length] for length in range(2, len(TRANSCRIPT_START)))
    alternatives = (
        # An answer opens with a header, in which a fine-tune may name anything.
        rf"\A\s*language\b[^<]{{0,60}}{TRANSCRIPT_START}",
        rf"\A\s*(?:{name})\s*{TRANSCRIPT_START}",
        # It may end before the marker does, or leave the marker out.
        rf"\A\s*language(?: (?:{name})\b|\s*\Z)(?:(?:{unfinished_marker}|<)\Z)?",
        # The model may start again in the middle of its text.
        rf"\s*(?:language \w+\s*)?{TRANSCRIPT_START}",
    )
    return re.compile(rf"(?:{'|'.join(alternatives)})\s*")
