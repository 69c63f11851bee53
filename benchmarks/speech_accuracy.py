"""Word error rates beside transformers, and the error of word times, for a running Whisper server.

PYTHONPATH=tests python benchmarks/speech_accuracy.py http://127.0.0.1:8000 openai/whisper-base
"""

import random
import sys

import numpy as np
import openai
import torch
import transformers

from support import recordings, speaker
from support.scoring import time_errors, word_errors, words_of


def main(url: str, name: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3600)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)

    def theirs(speech: speaker.Speech, timed: bool) -> str:
        is_long = len(speech.samples) > 30 * recordings.RATE
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
        inputs = processor(speech.samples, sampling_rate=recordings.RATE, return_tensors="pt", **whole)
        tokens = model.generate(**inputs, language="en", return_timestamps=timed or is_long)
        return str(processor.decode(tokens[0], skip_special_tokens=True))

    texts, rng = speaker.sentences(140, seed=7), random.Random(7)
    sets = {
        "sentences": list(map(speaker.say, texts[:40])),
        "one recording": [speaker.talk(texts, [rng.uniform(0.3, 1.5) for _ in texts])],
        "without pauses": [speaker.talk([text[:-1] for text in texts[:32]], [0] * 32)],
    }
    ways = "ours", "theirs", "ours timed", "theirs timed"
    for title, speeches in sets.items():
        errors, times = dict.fromkeys(ways, 0), []
        for speech in speeches:
            request = {"model": name, "file": recordings.saved(speech.samples), "language": "en"}
            plain = client.audio.transcriptions.create(**request)
            timed = client.audio.transcriptions.create(
                **request, response_format="verbose_json", timestamp_granularities=["word"]
            )
            written = plain.text, theirs(speech, False), timed.text, theirs(speech, True)
            for way, text in zip(ways, written, strict=True):
                errors[way] += word_errors(speech.text, text)
            times += list(
                time_errors(speech.words, [(each.word, each.start, each.end) for each in timed.words])
            )
        count = sum(len(words_of(speech.text)) for speech in speeches)
        seconds = sum(len(speech.samples) for speech in speeches) / recordings.RATE
        rates = ", ".join(f"{way} {100 * wrong / count:.1f}%" for way, wrong in errors.items())
        print(f"{title}: {seconds:.0f} s, {count} words; {rates}")
        late = sum(time > 0.3 for time in times)
        print(
            f"  times: median {np.median(times):.2f}, worst {max(times):.2f}; {late} of {len(times)} over 0.3"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
