"""Compares a running Whisper server's word error rate with transformers', and measures its word timestamps.

PYTHONPATH=tests python benchmarks/speech_accuracy.py http://127.0.0.1:8000 openai/whisper-base
"""

import random
import sys
from collections import Counter

import numpy as np
import openai
import torch
import transformers

from support import audio_files, speaker
from support.scoring import count_word_errors, normalized_words, timestamp_errors

WINDOW_SAMPLES = 30 * audio_files.RATE
TIMESTAMP_TOLERANCE_SECONDS = 0.3


class TransformersWhisper:
    """Transcribes English with transformers, in float32."""

    def __init__(self, name: str) -> None:
        self._processor = transformers.WhisperProcessor.from_pretrained(name)
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)

    def transcribe(self, samples: np.ndarray, *, timestamps: bool) -> str:
        options = {}
        if len(samples) > WINDOW_SAMPLES:
            # transformers' long-form decoding needs all the features, and timestamps.
            options = {"truncation": False, "padding": "longest", "return_attention_mask": True}
            timestamps = True
        inputs = self._processor(samples, sampling_rate=audio_files.RATE, return_tensors="pt", **options)
        token_ids = self._model.generate(**inputs, language="en", return_timestamps=timestamps)
        return str(self._processor.decode(token_ids[0], skip_special_tokens=True))


def make_datasets() -> dict[str, list[speaker.Speech]]:
    """Synthesizes the sets of speech to transcribe, keyed by title."""
    texts = speaker.sentences(140, seed=7)
    rng = random.Random(7)
    pauses = [rng.uniform(0.3, 1.5) for _ in texts]
    unpunctuated = [text.removesuffix(".") for text in texts[:32]]
    return {
        "sentences": [speaker.say(text) for text in texts[:40]],
        "one recording": [speaker.say_with_pauses(texts, pauses)],
        "without pauses": [speaker.say_with_pauses(unpunctuated, [0] * len(unpunctuated))],
    }


def evaluate(
    client: openai.OpenAI, name: str, baseline: TransformersWhisper, dataset: list[speaker.Speech]
) -> tuple[Counter[str], list[float]]:
    """Returns the word errors of each way of transcribing, and the server's timestamp errors in seconds."""
    word_errors: Counter[str] = Counter()
    time_errors: list[float] = []
    for speech in dataset:
        request = {"model": name, "file": audio_files.saved(speech.samples), "language": "en"}
        plain = client.audio.transcriptions.create(**request)
        timed = client.audio.transcriptions.create(
            **request, response_format="verbose_json", timestamp_granularities=["word"]
        )
        transcripts = {
            "ours": plain.text,
            "theirs": baseline.transcribe(speech.samples, timestamps=False),
            "ours timed": timed.text,
            "theirs timed": baseline.transcribe(speech.samples, timestamps=True),
        }
        for label, transcript in transcripts.items():
            word_errors[label] += count_word_errors(speech.text, transcript)
        time_errors.extend(timestamp_errors(speech.words, timed.words))
    return word_errors, time_errors


def main(url: str, name: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3600)
    baseline = TransformersWhisper(name)
    for title, dataset in make_datasets().items():
        word_errors, time_errors = evaluate(client, name, baseline, dataset)

        num_words = sum(len(normalized_words(speech.text)) for speech in dataset)
        seconds = sum(len(speech.samples) for speech in dataset) / audio_files.RATE
        rates = ", ".join(f"{label} {100 * count / num_words:.1f}%" for label, count in word_errors.items())
        print(f"{title}: {seconds:.0f} s, {num_words} words; {rates}")

        num_inaccurate = sum(error > TIMESTAMP_TOLERANCE_SECONDS for error in time_errors)
        print(
            f"  times: median {np.median(time_errors):.2f}, worst {max(time_errors):.2f}; "
            f"{num_inaccurate} of {len(time_errors)} over {TIMESTAMP_TOLERANCE_SECONDS}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
