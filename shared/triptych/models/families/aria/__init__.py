"""Aria: SigLIP, a projector with learned queries, and a mixture of experts."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.family import Family, TokenizerOverrides
from triptych.models.text_config import LLAMA_DEFAULTS, ExpertsConfig, TextConfig

_DEFAULTS = LLAMA_DEFAULTS | {
    "intermediate_size": 4096,
    "moe_num_experts": 8,
    "moe_topk": 2,
    "moe_num_shared_experts": 2,
}
# From the authors' first names, and from those of transformers in memory, to those published now.
_RENAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.", ""),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^language_model\.(?=layers|norm|embed_tokens)", "language_model.model."),
    (r"\.vision_model\.", "."),
    (r"\.ln_kv\.", ".layer_norm_kv."),
    (r"\.ln_ffn\.", ".layer_norm."),
    (r"\.ffn\.", ".feed_forward."),
    (r"\.experts\.gate_up_proj$", ".experts.fc1.weight"),
    (r"\.experts\.down_proj$", ".experts.fc2.weight"),
)


def queries_by_patches(checkpoint: Checkpoint) -> dict[int, int]:
    given = checkpoint.config.get("projector_patch_to_query_dict") or {1225: 128, 4900: 256}
    return {int(patches): int(queries) for patches, queries in given.items()}


def describe(checkpoint: Checkpoint) -> Family:
    checkpoint.rename(_RENAMES)
    text = checkpoint.config_section("text_config", _DEFAULTS)
    # In the authors' config, intermediate_size is another number, which no tensor has.
    width = text.get("moe_intermediate_size") or text["intermediate_size"]
    shared = width * text["moe_num_shared_experts"]
    experts = ExpertsConfig(
        text["moe_num_experts"], text["moe_topk"], width, shared, renormalises=True, is_stacked=True
    )
    return Family(
        checkpoint,
        TextConfig.like_llama(
            text, body="language_model.model", head="language_model.lm_head", experts=experts
        ),
        media="image",
        tower="triptych.models.families.aria.tower:AriaTower",
        preprocessor="triptych.models.families.aria.processor:AriaProcessor",
        biased=r"^vision_tower\.|\.cross_attn\.(linear|multihead_attn\.out_proj)$",
        tower_prefixes=("vision_tower.", "multi_modal_projector."),
        tower_width=checkpoint.config_section("vision_config", {}).get("hidden_size", 1152),
        picture_rows=max(queries_by_patches(checkpoint)),
        unused=r"^vision_tower\.post_layernorm\.",
        # Its tokenizer spells the end of a turn in several ordinary tokens.
        tokenizer_overrides=TokenizerOverrides(
            stop_strings=("<|im_end|>",), special_tokens=("<|img|>",), uses_tokenizer_as_saved=True
        ),
    )
