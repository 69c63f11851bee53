"""Aria: a SigLIP tower, a projector with learned queries, and a mixture of experts."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.models.families.idefics3 import vision_config
from triptych.models.family import Family, ResizableImageSpec, TokenizerOverrides, VariableLengthTowerSpec
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model
from triptych.models.specs import MLPSpec, MoESpec, RouterSpec

_DEFAULTS = LLAMA_DEFAULTS | {
    "intermediate_size": 4096,
    "moe_num_experts": 8,
    "moe_topk": 2,
    "moe_num_shared_experts": 2,
}
_MAX_CROPS = 8
"""The most crops of a split image, with transformers' default `split_resolutions`."""
# Maps the authors' original tensor names, and transformers' in-memory ones, to the published names.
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
    """Maps the number of patches in a crop to the number of tokens that the projector makes of it."""
    given = checkpoint.config.get("projector_patch_to_query_dict") or {1225: 128, 4900: 256}
    return {int(patches): int(queries) for patches, queries in given.items()}


def describe(checkpoint: Checkpoint) -> Family:
    """Describes an Aria checkpoint, in its authors' layout or in transformers'."""
    checkpoint.set_tensor_renames(_RENAMES)
    config = checkpoint.config_section("text_config", _DEFAULTS)
    # In the authors' config, intermediate_size is another number, which no tensor has.
    expert_size = config.get("moe_intermediate_size") or config["intermediate_size"]
    moe = MoESpec(
        num_experts=config["moe_num_experts"],
        top_k=config["moe_topk"],
        intermediate_size=expert_size,
        shared_experts=MLPSpec.gated("mlp.shared_experts", expert_size * config["moe_num_shared_experts"]),
        router=RouterSpec("mlp.router", renormalize=True),
        fused_names=("fc1.weight", "fc2.weight"),
    )
    layer = llama_layer(config, experts=moe)
    language_model = llama_model(
        config, layer, prefix="language_model.model", lm_head_name="language_model.lm_head"
    )
    num_queries = queries_by_patches(checkpoint)
    tower = VariableLengthTowerSpec(
        implementation=f"{__name__}.tower:AriaTower",
        weight_prefixes=("vision_tower.", "multi_modal_projector."),
        hidden_size=vision_config(checkpoint)["hidden_size"],
        required_biases=r"^vision_tower\.|\.cross_attn\.(linear|multihead_attn\.out_proj)$",
        max_sequence_length=max(num_queries),
        max_requested_length=max(num_queries),
        max_output_tokens=_MAX_CROPS * max(num_queries.values()),
    )
    # The tokenizer spells the end of a turn in several ordinary tokens.
    tokenizer_overrides = TokenizerOverrides(
        eos_strings=("<|im_end|>",), special_tokens=("<|img|>",), uses_tokenizer_as_saved=True
    )
    return Family(
        checkpoint,
        language_model,
        {
            "image": ResizableImageSpec(
                f"{__name__}.processor:AriaProcessor", tower, f"{__name__}.cost:photo_costs"
            )
        },
        tokenizer_overrides,
        ignored_weights=r"^vision_tower\.post_layernorm\.",
    )
