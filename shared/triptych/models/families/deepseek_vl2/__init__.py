"""DeepSeek-VL2: a whole view and up to nine tiles through SigLIP, and experts with latent attention."""

from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.models.family import Family, TokenizerOverrides
from triptych.models.text_config import LLAMA_DEFAULTS, ExpertsConfig, LatentConfig, TextConfig

# The authors', for the fields that their configs leave out.
_DEFAULTS = LLAMA_DEFAULTS | {
    "first_k_dense_replace": 0,
    "kv_lora_rank": 512,
    "moe_intermediate_size": 1407,
    "num_hidden_layers": 30,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 102400,
}
_VISION_DEFAULTS = {
    "heads": 16,
    "image_size": 384,
    "layers": 27,
    "mlp_ratio": 3.7362,
    "patch_size": 14,
    "width": 1152,
}
_SUPPORTED = {"scoring_func": ("softmax",), "topk_method": ("greedy", "gready"), "moe_layer_freq": (1,)}
_TASK_TOKENS = ("<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>")
_TEMPLATE = """\
{{ bos_token }}
{%- for turn in messages %}
{%- set text %}
{%- for part in turn.content %}{{ "<image>\\n" if part.type == "image" else part.text }}{% endfor %}
{%- endset %}
{%- if turn.role == "system" %}{{ text | trim + "\\n\\n" }}
{%- elif turn.role == "user" %}{{ "<|User|>: " + text | trim + "\\n\\n" }}
{%- elif turn.role == "assistant" %}{{ "<|Assistant|>: " + text | trim + eos_token }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|Assistant|>:{% endif %}"""


def vision_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.config_section("vision_config", _VISION_DEFAULTS)


def describe(checkpoint: Checkpoint) -> Family:
    text = checkpoint.config_section("language_config", _DEFAULTS)
    has_latent = text.get("use_mla", True)
    for name, values in (_SUPPORTED | ({"q_lora_rank": (None,)} if has_latent else {})).items():
        if text.get(name, values[0]) not in values:
            raise StartupError(
                f"config.json has language_config.{name} = {text[name]!r}; supported: {values[0]}"
            )
    width, renormalises = text["moe_intermediate_size"], bool(text.get("norm_topk_prob"))
    experts = ExpertsConfig(
        text["n_routed_experts"],
        text["num_experts_per_tok"],
        width,
        width * text["n_shared_experts"],
        renormalises,
        1.0 if renormalises else float(text.get("routed_scaling_factor", 1)),
        text["first_k_dense_replace"],
    )
    sizes = (text[name] for name in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    latent = LatentConfig(*sizes) if has_latent else None
    return Family(
        checkpoint,
        TextConfig.like_llama(
            text, body="language.model", head="language.lm_head", experts=experts, latent=latent
        ),
        media="image",
        tower="triptych.models.families.deepseek_vl2.tower:DeepseekTower",
        preprocessor="triptych.models.families.deepseek_vl2.processor:DeepseekProcessor",
        biased=r"^(vision|projector)\.",
        tower_prefixes=("vision.", "projector.", "image_newline", "view_seperator"),
        tower_width=vision_config(checkpoint)["width"],
        unused=r"^vision\.attn_pool\.",
        tokenizer_overrides=TokenizerOverrides(
            task_tokens=_TASK_TOKENS,
            # In the order in which the authors' processor adds them.
            special_tokens=("<image>", *_TASK_TOKENS, "<|User|>", "<|Assistant|>"),
            chat_template=_TEMPLATE,
            uses_tokenizer_as_saved=True,
        ),
    )
