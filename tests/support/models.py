"""The real models' names, and small random checkpoints with their tokenizers."""

import functools
import json
import shutil

import torch
import transformers

from triptych.core.settings import Settings
from triptych.models.registry import open_family

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
WHISPER = "openai/whisper-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SIGLIP = "google/siglip-base-patch16-224"

TINY_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


@functools.cache
def folder_of(name):
    return open_family(Settings(name)).checkpoint.folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def randomize(model):
    # The default initialisation is so small that a wrong position or image hardly moves the logits.
    for name, parameter in model.named_parameters():
        if parameter.dim() <= 1:
            parameter.data.normal_(1.0 if name.endswith("weight") else 0.0, 0.2)
        else:
            parameter.data.normal_(0, 1 if "embed_" in name else 1.5 / parameter[0].numel() ** 0.5)
    return model


def save_random(model_class, config, folder, **options):
    torch.manual_seed(0)
    model = randomize(model_class(config))
    model.save_pretrained(folder, **options)
    return model


def _save(model_class, config, folder, borrowed_from, **options):
    save_random(model_class, config, folder, **options)
    for file in folder_of(borrowed_from).iterdir():
        if file.suffix in (".json", ".txt") and file.name != "config.json":
            shutil.copyfile(file, folder / file.name)
    return folder


def save_tiny_llama(folder, max_shard_size="1GB", **changes):
    config = transformers.LlamaConfig(**TINY_TEXT | {"vocab_size": 49152} | changes)
    return _save(transformers.LlamaForCausalLM, config, folder, SMOLLM, max_shard_size=max_shard_size)


def save_tiny_idefics3(folder):
    """A crop is 96 pixels and 36 tokens."""
    vision = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=TINY_TEXT | {"model_type": "llama", "vocab_size": 49280},
        vision_config=vision | {"image_size": 96, "patch_size": 8},
        image_token_id=49190,
        pad_token_id=2,
        scale_factor=2,
    )
    _save(transformers.Idefics3ForConditionalGeneration, config, folder, SMOLVLM)
    edit_json(
        folder / "preprocessor_config.json", max_image_size={"longest_edge": 96}, size={"longest_edge": 192}
    )
    edit_json(folder / "processor_config.json", image_seq_len=36)
    return folder


def save_tiny_whisper(folder):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(d_model=32, tie_word_embeddings=False, **halves)
    return _save(transformers.WhisperForConditionalGeneration, config, folder, WHISPER)
