"""Small random Qwen3.5 checkpoints in the published layout. Their oracle is Qwen3-VL's."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import families, qwen3_vl
from support.models import randomize

TEXT = families.TEXT | {
    "attn_output_gate": True,
    # As published, the config names <|endoftext|> though turns end with <|im_end|>.
    "eos_token_id": 0,
    "full_attention_interval": 3,
    "head_dim": 48,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 32,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "num_hidden_layers": 4,
    "rms_norm_eps": 1e-4,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [3, 2, 1],
        "partial_rotary_factor": 0.25,
        "rope_theta": 100,
        "rope_type": "default",
    },
}
EXPERTS = {
    "moe_intermediate_size": 32,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "shared_expert_intermediate_size": 64,
}
VISION = qwen3_vl.VISION | {"deepstack_visual_indexes": [], "depth": 2}


def save(folder, model_type="qwen3_5", **text_changes):
    """Saves a model of any of the four types. The dense ones tie their head, as the small sizes do."""
    has_experts = "moe" in model_type
    text = TEXT | (EXPERTS if has_experts else {}) | {"tie_word_embeddings": not has_experts} | text_changes
    token_ids = qwen3_vl.save_tokenizer_and_processor(folder)
    if model_type.endswith("_text"):
        config = text | {"model_type": model_type}
        auto_class = transformers.AutoModelForCausalLM
    else:
        config = token_ids | {
            "model_type": model_type,
            "text_config": text | {"model_type": f"{model_type}_text"},
            "vision_config": VISION | {"model_type": model_type},
            "tie_word_embeddings": text["tie_word_embeddings"],
        }
        auto_class = transformers.AutoModelForImageTextToText
    published = json.dumps(config)
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(**json.loads(published)))
    _randomize(model)
    # The oracle would take an image token in an answer for a part of the image.
    model.lm_head.weight.data[token_ids["image_token_id"]] = 0
    # The experts stay stacked in `gate_up_proj` and `down_proj`, as published.
    model.save_pretrained(folder, save_original_format=False)
    (folder / "config.json").write_text(published)
    (folder / "generation_config.json").unlink()
    unused = {"mtp.fc.weight": torch.ones(64, 128), "mtp.layers.0.input_layernorm.weight": torch.ones(64)}
    save_file(
        load_file(folder / "model.safetensors") | unused, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def _randomize(model):
    for name, parameter in randomize(model).named_parameters():
        if name.endswith("A_log"):
            # The first head remembers a whole prompt, so that a wrong state shows.
            parameter.data.copy_(torch.linspace(-5, 1, len(parameter)))
        elif name.endswith("dt_bias"):
            parameter.data.normal_()
        elif name.endswith("norm.weight") and "linear_attn" not in name and "visual" not in name:
            parameter.data -= 1
        elif ".experts." in name:
            parameter.data.normal_(0, 1.5 / parameter.shape[2] ** 0.5)
        elif "embed_tokens" in name:
            # Larger tied embeddings would make the model repeat its last token.
            parameter.data *= 0.3
