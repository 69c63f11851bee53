"""Very small random checkpoints that need no download, for the tests of the GPU back end."""

import transformers

from support import deepseek, fallback, families, gemma3, gemma4, glm_ocr, qwen3_5, qwen3_vl
from support.models import TINY_TEXT, save_random

TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TINY_TEXT | {"vocab_size": 288, "num_hidden_layers": 1}
ENCODER_TEXT = TOWER | {"vocab_size": 288, "max_position_embeddings": 32}
GEMMA4_TEXT = {"num_hidden_layers": 2, "num_attention_heads": 2}


def save(name, folder, **fields):
    config = getattr(transformers, f"{name}Config")(**fields)
    kind = getattr(transformers, f"{name}ForConditionalGeneration", None) or getattr(
        transformers, f"{name}ForCausalLM"
    )
    save_random(kind, config, folder)
    (folder / "tekken.json").write_text('{"audio": {"transcription_delay_ms": 480, "frame_rate": 12.5}}')
    return folder


def save_whisper(folder):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 2)
    return save("Whisper", folder, d_model=32, vocab_size=288, max_source_positions=40, **halves, **tokens)


def save_encoder(folder, class_name, config_class, **fields):
    save_random(getattr(transformers, class_name), config_class(**fields), folder)
    return folder


def save_dual_encoder(folder, name):
    text = ENCODER_TEXT | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    vision = TOWER | {"image_size": 32, "patch_size": 8}
    config_class = getattr(transformers, f"{name}Config")
    return save_encoder(folder, f"{name}Model", config_class, text_config=text, vision_config=vision)


SAVERS = {
    "bert": lambda folder: save_encoder(folder, "BertModel", transformers.BertConfig, **ENCODER_TEXT),
    "bert_reranker": lambda folder: save_encoder(
        folder, "BertForSequenceClassification", transformers.BertConfig, **ENCODER_TEXT, num_labels=1
    ),
    "clip": lambda folder: save_dual_encoder(folder, "CLIP"),
    "siglip": lambda folder: save_dual_encoder(folder, "Siglip"),
    "llava": fallback.save_llava,
    "qwen2_5": lambda folder: families.save_qwen(folder, "2_5"),
    "qwen3_vl": lambda folder: qwen3_vl.save(folder, num_hidden_layers=2),
    "qwen3_5_moe": lambda folder: qwen3_5.save(
        folder, "qwen3_5_moe", num_hidden_layers=2, full_attention_interval=2
    ),
    "glm_ocr": lambda folder: glm_ocr.save(folder, num_hidden_layers=1),
    "aria": families.save_aria,
    "deepseek": lambda folder: deepseek.save(folder, **deepseek.SIGMOID_ROUTING),
    "gemma3": lambda folder: gemma3.save(folder, num_hidden_layers=2, sliding_window_pattern=2),
    "gemma4_e2b": lambda folder: gemma4.save_e2b(
        folder, **GEMMA4_TEXT, layer_types=[gemma4.FULL] * 2, num_kv_shared_layers=1
    ),
    "gemma4_a4b": lambda folder: gemma4.save_a4b(
        folder, **GEMMA4_TEXT, layer_types=None, num_experts=3, top_k_experts=2
    ),
    "gemma4_unified": gemma4.save_unified,
    "whisper": save_whisper,
    "qwen3": lambda folder: save("Qwen3", folder, **TEXT, head_dim=16),
    "idefics3": lambda folder: save(
        "Idefics3",
        folder,
        text_config=TEXT | {"model_type": "llama"},
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        pad_token_id=2,
    ),
    "voxtral": lambda folder: save(
        "VoxtralRealtime",
        folder,
        text_config=TEXT | {"head_dim": 16, "sliding_window": 20},
        audio_config=TOWER | {"head_dim": 16, "sliding_window": 10},
    ),
}
