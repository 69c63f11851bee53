"""A small random Voxtral Realtime in the published layout, and transformers as its oracle."""

import base64
import itertools
import json

import torch
import transformers
from mistral_common.tokens.tokenizers.base import SpecialTokens

from support.audio_files import RATE
from support.models import TINY_TEXT, save_random

NUM_SPECIAL_TOKENS = 60
VOCAB_SIZE = 800
SLIDING_WINDOW = 90


def _tekken():
    names = ["<unk>", "<s>", "</s>"]
    names += [each.value for each in SpecialTokens if each.value not in (*names, "[STREAMING_PAD]")]
    names.insert(32, "[STREAMING_PAD]")
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [
        *(f" {each}" for each in letters),
        *(f" {a}{b}" for a, b in itertools.product(letters, repeat=2)),
    ]
    spellings = [*(bytes([each]) for each in range(256)), *map(str.encode, words)]
    return {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}|[^\p{L}\p{N}]",
            "num_vocab_tokens": len(spellings),
            "default_vocab_size": VOCAB_SIZE,
            "default_num_special_tokens": NUM_SPECIAL_TOKENS,
            "version": "v13",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(each).decode(), "token_str": None}
            for rank, each in enumerate(spellings)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
        ],
        "audio": {
            "sampling_rate": RATE,
            "frame_rate": 12.5,
            "audio_encoding_config": {"num_mel_bins": 128, "hop_length": 160, "window_size": 400},
            "transcription_format": "streaming",
            "transcription_delay_ms": 480,
            "streaming_look_ahead_ms": 2.5,
            "streaming_look_back_ms": 52.5,
            "streaming_n_left_pad_tokens": 32,
        },
    }


def save_tiny(folder):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    tower = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.VoxtralRealtimeConfig(
        text_config=TINY_TEXT
        | rope
        | {"vocab_size": VOCAB_SIZE, "head_dim": 16, "sliding_window": SLIDING_WINDOW},
        audio_config=tower | rope | {"head_dim": 16, "sliding_window": 75},
    )
    model = save_random(transformers.VoxtralRealtimeForConditionalGeneration, config, folder)
    # With a tied head, large token embeddings would only have each token repeat itself.
    model.get_input_embeddings().weight.data *= 0.1
    # Most of a spectrogram is its floor, which would drown the rest.
    first = model.model.audio_tower.embedder.conv1.weight.data
    first.sub_(first.mean(dim=1, keepdim=True)).mul_(20)
    model.save_pretrained(folder)
    transformers.VoxtralRealtimeFeatureExtractor().save_pretrained(folder)
    write_tekken(folder)
    return folder


def write_tekken(folder):
    (folder / "tekken.json").write_text(json.dumps(_tekken()))


class VoxtralOracle:
    def __init__(self, folder):
        self._processor = transformers.VoxtralRealtimeProcessor(
            transformers.VoxtralRealtimeFeatureExtractor.from_pretrained(folder),
            transformers.MistralCommonBackend(folder / "tekken.json"),
        )
        self._model = transformers.VoxtralRealtimeForConditionalGeneration.from_pretrained(
            folder, dtype=torch.float32
        )

    def scored(self, samples):
        """The tokens, and their log-probabilities."""
        inputs = self._processor(samples, return_tensors="pt")
        options = {"output_logits": True, "return_dict_in_generate": True}
        output = self._model.generate(**inputs, **options, do_sample=False, eos_token_id=None)
        logprobs, tokens = torch.cat(output.logits).log_softmax(1).max(1)
        return tokens.tolist(), logprobs.tolist()

    def tokens(self, samples):
        return self.scored(samples)[0]

    def text(self, samples):
        return self._processor.tokenizer.decode(
            [each for each in self.tokens(samples) if each >= NUM_SPECIAL_TOKENS]
        ).lstrip()
