"""Small Qwen3-ASR checkpoints: a random one with transformers as its oracle, and one built to hear tones."""

import copy
import itertools
import json

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from support.families import edit_names
from support.models import randomize

# Like the published template, it keeps only the system's text and the audio.
TEMPLATE = """{{ "<|im_start|>system\\n" }}
{%- for turn in messages if turn.role == "system" %}{{ turn.content | map(attribute="text") | join }}
{%- endfor %}{{ "<|im_end|>\\n<|im_start|>user\\n" }}
{%- for turn in messages %}{% for part in turn.content if part.type == "audio" -%}
<|audio_start|><|audio_pad|><|audio_end|>{% endfor %}{% endfor -%}
{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}"""
PREPROCESSOR = {
    "feature_extractor_type": "WhisperFeatureExtractor",
    "processor_class": "Qwen3ASRProcessor",
    "feature_size": 128,
    "hop_length": 160,
    "n_fft": 400,
    "chunk_length": 30,
    "n_samples": 480000,
    "nb_max_frames": 3000,
    "dither": 0.0,
    "padding_value": 0.0,
    "return_attention_mask": True,
}
_AUDIO_TOKENS = {
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *_AUDIO_TOKENS.values()]
_TEXT_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_TEXT_FIELDS += ("num_key_value_heads", "head_dim", "vocab_size")
_AUDIO_FIELDS = ("encoder_layers", "d_model", "encoder_ffn_dim", "encoder_attention_heads")
_AUDIO_FIELDS += ("downsample_hidden_size",)
_AUTHORS_NAMES = (
    (r"^model\.multi_modal_projector\.linear_", "model.audio_tower.proj"),
    (r"^model\.audio_tower", "audio_tower"),
    (r"^model\.language_model", "model"),
    (r"^", "thinker."),
)

RATE = 16_000


def converted_config(text_sizes, audio_sizes, theta=1e6):
    """Returns a config as transformers' conversion writes it. Sizes follow the fields above."""
    text = dict(zip(_TEXT_FIELDS, text_sizes, strict=True))
    text |= {"model_type": "qwen3", "max_position_embeddings": 65536, "tie_word_embeddings": True}
    text |= {"rope_parameters": {"rope_theta": theta, "rope_type": "default"}, "sliding_window": None}
    audio = dict(zip(_AUDIO_FIELDS, audio_sizes, strict=True))
    audio |= {"model_type": "qwen3_asr_encoder", "output_dim": text["hidden_size"], "num_mel_bins": 128}
    audio |= {"n_window": 50, "n_window_infer": 800, "max_position_embeddings": 13}
    return {
        "model_type": "qwen3_asr",
        "text_config": text,
        "audio_config": audio,
        "tie_word_embeddings": True,
    }


def authors_config(converted):
    """Returns the same model's config as its authors published it."""
    text = dict(converted["text_config"])
    text["rope_theta"] = text.pop("rope_parameters")["rope_theta"]
    text["rope_scaling"] = {"rope_type": "default", "type": "default", "mrope_section": [24, 20, 20]}
    text["rope_scaling"] |= {"interleaved": True, "mrope_interleaved": True}
    audio = converted["audio_config"] | {
        "model_type": "qwen3_asr_audio_encoder",
        "max_source_positions": 1500,
    }
    del audio["max_position_embeddings"]
    return {
        "model_type": "qwen3_asr",
        "architectures": ["Qwen3ASRForConditionalGeneration"],
        "support_languages": ["Chinese", "English", "Filipino"],
        "thinker_config": {"text_config": text, "audio_config": audio, "dtype": "bfloat16"},
    }


# The configs as sgl-project/sglang's tests (1.7B) and a Swift port's (0.6B) list them, and the counts that
# several fine-tuning reports give.
PUBLISHED = {
    "0.6B": (converted_config((28, 1024, 3072, 16, 8, 128, 151936), (18, 896, 3584, 14, 480)), 782_426_112),
    "1.7B": (
        converted_config((28, 2048, 6144, 16, 8, 128, 151936), (24, 1024, 4096, 16, 480)),
        2_038_052_480,
    ),
}


def new_model(config):
    return transformers.Qwen3ASRForConditionalGeneration(transformers.Qwen3ASRConfig(**copy.deepcopy(config)))


def _write_json(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def _save_tokenizer(folder, words=()):
    """Saves a token for each byte and each of `words`, with no tokenizer.json, as the authors did."""
    alphabet = sorted(ByteLevel.alphabet())
    added = {
        index: {"content": token, "special": token in _SPECIAL_TOKENS}
        for index, token in enumerate([*_SPECIAL_TOKENS, "<asr_text>", *words], start=len(alphabet))
    }
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    config |= {"pad_token": "<|endoftext|>", "extra_special_tokens": _AUDIO_TOKENS}
    _write_json(folder, vocab={name: index for index, name in enumerate(alphabet)}, tokenizer_config=config)
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return transformers.Qwen2Tokenizer.from_pretrained(folder)


def _save_as_published(folder, model, config, tokenizer):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.config.tie_word_embeddings = False
    model.save_pretrained(folder, save_original_format=False)
    edit_names(folder, *_AUTHORS_NAMES)
    _write_json(
        folder,
        config=authors_config(config),
        preprocessor_config=PREPROCESSOR,
        chat_template={"chat_template": TEMPLATE},
        generation_config={
            "eos_token_id": tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]),
            "do_sample": False,
            "temperature": 1e-6,
        },
    )
    return folder


class Qwen3AsrOracle:
    """A small random model in transformers, which it saves under `folder` in both published layouts."""

    def __init__(self, folder):
        self.authors_folder = folder / "authors"
        self.converted_folder = folder / "converted"
        self.authors_folder.mkdir()
        self.tokenizer = _save_tokenizer(self.authors_folder)
        config = converted_config((2, 64, 96, 4, 2, 24, len(self.tokenizer)), (2, 48, 64, 2, 8), theta=100.0)
        config["audio_token_id"] = self.tokenizer.audio_token_id
        config["pad_token_id"] = self.tokenizer.pad_token_id
        config["eos_token_id"] = self.tokenizer.eos_token_id
        torch.manual_seed(0)
        self.model = randomize(new_model(config)).eval()
        # Tied embeddings as large as the other families' would make the model repeat its last token.
        self.model.get_input_embeddings().weight.data *= 0.2
        self.processor = transformers.Qwen3ASRProcessor(
            transformers.Qwen3ASRFeatureExtractor(), self.tokenizer, chat_template=TEMPLATE
        )
        self.model.save_pretrained(self.converted_folder)
        self.processor.save_pretrained(self.converted_folder)
        _save_as_published(self.authors_folder, copy.deepcopy(self.model), config, self.tokenizer)

    @torch.no_grad()
    def logprobs(self, clips, output, context="", prefill=""):
        """Returns the log-probabilities at each output position, and the prompt's tokens."""
        features = [self.processor(text="<|audio_pad|>", audio=clip) for clip in clips]
        audio = "".join(
            f"<|audio_start|>{self.tokenizer.decode(each.input_ids[0])}<|audio_end|>" for each in features
        )
        prompt = self.tokenizer.encode(
            f"<|im_start|>system\n{context}<|im_end|>\n<|im_start|>user\n{audio}<|im_end|>\n"
            f"<|im_start|>assistant\n{prefill}"
        )
        token_ids = torch.tensor(prompt + output[:-1])
        embeddings = self.model.get_input_embeddings()(token_ids)
        is_audio = (torch.arange(len(token_ids)) < len(prompt)) & (token_ids == self.tokenizer.audio_token_id)
        # Each clip alone, since in a batch transformers pads a clip's samples to the longest one's.
        embeddings[is_audio] = torch.cat([self.embeddings(clip) for clip in clips])
        logits = self.model(inputs_embeds=embeddings[None]).logits
        return logits[0, len(prompt) - 1 :].log_softmax(1), prompt

    @torch.no_grad()
    def embeddings(self, clip):
        inputs = self.processor(text="<|audio_pad|>", audio=clip)
        return self.model.get_audio_features(inputs.input_features, inputs.input_features_mask).pooler_output


SCRIPTS = {
    "weather": (" English", ["Today", " is", " sunny", ",", " and", " warm", "."]),
    "chinese": (" Chinese", ["你好", "世界", "。"]),
    "name": (" English", ["Meet", " triptick", "!"]),
    "stutter": (" English", ["Sing", " la", " now"]),
    "loop": (" English", ["Again", " over", " over"]),
}
"""The language and the tokens that the listening checkpoint writes for each of its sounds."""
HOTWORD = " Triptych"
"""In the context, it makes the listening checkpoint write this in place of " triptick"."""
_FIRST_BAND = 5
_NUM_BANDS = 16
_SURE = 20.0


def sound(name, seconds=2.0):
    """Returns the pulsing tone of one of `SCRIPTS`, or for any other name one that is not speech."""
    band = _FIRST_BAND + (list(SCRIPTS).index(name) if name in SCRIPTS else len(SCRIPTS))
    # The tower keeps every eighth mel bin, and a bin of the Fourier transform is 40 Hz wide.
    pitch = 40 * transformers.Qwen3ASRFeatureExtractor().mel_filters[:, 8 * band].argmax()
    time = np.arange(round(seconds * RATE)) / RATE
    envelope = 0.1 + 0.4 * np.sin(np.pi * time / 0.7) ** 16
    return (envelope * np.sin(2 * np.pi * pitch * time)).astype(np.float32)


@torch.no_grad()
def save_listening(folder, extra_tokens=()):
    """Saves a checkpoint whose weights are set so that it answers `sound` with `SCRIPTS`, in the real format.

    A token's embedding is one-hot, and the head is a table of which token follows which. The tower gives the
    band of the tone that it hears, and attention averages that over the prompt, to choose between followers.
    """
    languages = [" None", " English", " Chinese"]
    words = dict.fromkeys(word for _, script in SCRIPTS.values() for word in script if len(word.encode()) > 1)
    tokenizer = _save_tokenizer(folder, ["language", *languages, HOTWORD, *words, *extra_tokens])
    vocab_size = len(tokenizer)
    width = vocab_size + _NUM_BANDS + 1
    config = converted_config((1, width, 8, 2, 2, 32, vocab_size), (1, 32, 8, 2, 2))
    model = new_model(config)
    for name, parameter in model.named_parameters():
        parameter.fill_(1 if parameter.dim() == 1 and name.endswith("weight") else 0)
    _hear_bands(model.model.audio_tower, model.model.multi_modal_projector)

    def token(text):
        [token_id] = tokenizer.encode(text)
        return token_id

    model.get_input_embeddings().weight.copy_(torch.eye(vocab_size, width))
    attention = model.model.language_model.layers[0].self_attn
    evidence = slice(vocab_size, width)
    attention.v_proj.weight[:_NUM_BANDS, vocab_size:-1] = torch.eye(_NUM_BANDS)
    attention.v_proj.weight[_NUM_BANDS, token(HOTWORD)] = 1
    attention.o_proj.weight[evidence, : _NUM_BANDS + 1] = torch.eye(_NUM_BANDS + 1) * 0.5 / width**0.5

    head = torch.zeros(vocab_size, width)
    end = "<|im_end|>"
    chains = [["\n", "language", language, "<asr_text>", end] for language in languages]
    chains += [["<asr_text>", *script, end] for _, script in SCRIPTS.values()]
    chains.append(["Meet", HOTWORD, "!"])
    for previous, following in itertools.chain.from_iterable(map(itertools.pairwise, chains)):
        head[token(following), token(previous)] = _SURE
    for index, (language, script) in enumerate(SCRIPTS.values()):
        head[[token(language), token(script[0])], vocab_size + _FIRST_BAND + index] = _SURE / 2
    head[token(HOTWORD), -1] = _SURE / 2
    # Without evidence, the first of each pair wins. The stutter ends only when it is sampled.
    head[token(" None"), token("language")] += 0.3
    head[token(end), token("<asr_text>")] += 0.3
    head[token(" triptick"), token("Meet")] += 0.002
    head[token(" la"), token(" la")] = _SURE + 0.001
    head[token(end), token(" over")] = 0
    model.lm_head.weight = torch.nn.Parameter(head)
    return _save_as_published(folder, model, config, tokenizer)


def _hear_bands(tower, projector):
    """Makes the last 17 values of an embedding show which band is loud, and a little else in silence."""
    # The first channel passes what is loud. The second is constant, and drowns the position embeddings.
    for convolution in (tower.conv2d1, tower.conv2d2, tower.conv2d3):
        convolution.weight[0, 0, 1, 1] = 1
    tower.conv2d1.weight *= 100
    tower.conv2d1.bias[0] = -70
    tower.conv2d3.bias[1] = 10
    tower.conv_out.weight[:_NUM_BANDS, :_NUM_BANDS] = 100 * torch.eye(_NUM_BANDS)
    tower.conv_out.weight[_NUM_BANDS, _NUM_BANDS] = 100
    projector.linear_1.weight.copy_(10 * torch.eye(32))
    projector.linear_2.weight[-_NUM_BANDS - 1 : -1, :_NUM_BANDS] = torch.eye(_NUM_BANDS)
    projector.linear_2.bias[-1] = 1
