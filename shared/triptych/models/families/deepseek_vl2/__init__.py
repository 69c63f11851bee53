"""DeepSeek-VL2: a global view and up to nine crops through SigLIP, and a mixture of experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv
from triptych.models.family import Family, ModalitySpec, TokenizerOverrides, TowerSpec
from triptych.models.llama import LLAMA_DEFAULTS, llama_layer, llama_model, rope_parameters
from triptych.models.specs import LayerSpec, MLASpec, MLPSpec, MoESpec, RopeSpec, RouterSpec

MERGE_SIZE = 2
"""The side, in patches, of the square that the projector merges into one token."""

# The authors' defaults, for the fields that their configs leave out.
_DEFAULTS = LLAMA_DEFAULTS | {
    "first_k_dense_replace": 0,
    "kv_lora_rank": 512,
    "moe_intermediate_size": 1407,
    "moe_layer_freq": 1,
    "n_group": 1,
    "num_hidden_layers": 30,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "routed_scaling_factor": 1.0,
    "scoring_func": "softmax",
    "topk_group": 1,
    "topk_method": "greedy",
    "use_mla": True,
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
_TOPK_METHODS = ("greedy", "group_limited_greedy", "noaux_tc", "gready")
"""The last is how DeepSeek-V2's code spells the first."""
_IMAGE_LAYOUT = {"tile_tag": "2D", "global_view_pos": "head"}
_TASK_TOKENS = ("<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>")
_CHAT_TEMPLATE = """\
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


def vision_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Returns the tower's config, with the authors' defaults filled in."""
    return checkpoint.config_section("vision_config", _VISION_DEFAULTS)


def describe(checkpoint: Checkpoint) -> Family:
    """Describes a DeepSeek-VL2 checkpoint."""
    for name, value in _IMAGE_LAYOUT.items():
        if checkpoint.config.get(name, value) != value:
            raise StartupError(f"config.json has {name} = {checkpoint.config[name]!r}; supported: {value}")
    config = checkpoint.config_section("language_config", _DEFAULTS)
    layers = [_layer(config, index) for index in range(config["num_hidden_layers"])]
    language_model = llama_model(config, layers, prefix="language.model", lm_head_name="language.lm_head")
    tower = TowerSpec(
        implementation=f"{__name__}.tower:DeepseekTower",
        weight_prefixes=("vision.", "projector.", "image_newline", "view_seperator"),
        hidden_size=vision_config(checkpoint)["width"],
        required_biases=r"^(vision|projector)\.",
        max_output_tokens=_max_image_tokens(checkpoint),
    )
    tokenizer_overrides = TokenizerOverrides(
        task_tokens=_TASK_TOKENS,
        # In the order in which the authors' processor adds them, which decides their ids.
        special_tokens=("<image>", *_TASK_TOKENS, "<|User|>", "<|Assistant|>"),
        chat_template=_CHAT_TEMPLATE,
        uses_tokenizer_as_saved=True,
    )
    return Family(
        checkpoint,
        language_model,
        {"image": ModalitySpec(f"{__name__}.processor:DeepseekProcessor", tower)},
        tokenizer_overrides,
        ignored_weights=r"^vision\.attn_pool\.",
    )


def _max_image_tokens(checkpoint: Checkpoint) -> int:
    """An upper bound on the embeddings of one image: its views', as if each of their rows had a newline."""
    config = vision_config(checkpoint)
    crop_size = config["image_size"]
    resolutions = checkpoint.config.get("candidate_resolutions") or [(crop_size, crop_size)]
    max_views = 1 + max(width * height for width, height in resolutions) // crop_size**2
    tokens_per_side = cdiv(crop_size // config["patch_size"], MERGE_SIZE)
    return int(max_views * tokens_per_side * (tokens_per_side + 1) + 1)


def _layer(config: Mapping[str, Any], index: int) -> LayerSpec:
    """Describes one layer. The first `first_k_dense_replace` have no experts."""
    has_experts = (
        config.get("n_routed_experts") is not None
        and index >= config["first_k_dense_replace"]
        and index % config["moe_layer_freq"] == 0
    )
    layer = llama_layer(config, experts=_experts(config) if has_experts else None)
    if not config["use_mla"]:
        return layer
    _supported_value(config, "q_lora_rank", (None,))
    mla = MLASpec(
        num_heads=config["num_attention_heads"],
        kv_lora_rank=config["kv_lora_rank"],
        qk_nope_head_dim=config["qk_nope_head_dim"],
        qk_rope_head_dim=config["qk_rope_head_dim"],
        v_head_dim=config["v_head_dim"],
    )
    return replace(layer, mixer=mla, rope=RopeSpec(mla.qk_rope_head_dim, rope_parameters(config)))


def _experts(config: Mapping[str, Any]) -> MoESpec:
    expert_size = config["moe_intermediate_size"]
    return MoESpec(
        num_experts=config["n_routed_experts"],
        top_k=config["num_experts_per_tok"],
        intermediate_size=expert_size,
        shared_experts=MLPSpec.gated("mlp.shared_experts", expert_size * config["n_shared_experts"]),
        router=_router(config),
    )


def _router(config: Mapping[str, Any]) -> RouterSpec:
    topk_method = _supported_value(config, "topk_method", _TOPK_METHODS)
    router = RouterSpec(
        name="mlp.gate",
        scoring_func=_supported_value(config, "scoring_func", ("softmax", "sigmoid")),
        has_correction_bias=topk_method == "noaux_tc",
        # The authors leave the weight of a single expert as it is.
        renormalize=bool(config.get("norm_topk_prob")) and config["num_experts_per_tok"] > 1,
        routed_scaling_factor=float(config["routed_scaling_factor"]),
    )
    if topk_method in ("group_limited_greedy", "noaux_tc"):
        return replace(router, num_groups=config["n_group"], topk_groups=config["topk_group"])
    return router


def _supported_value(config: Mapping[str, Any], name: str, supported: tuple[Any, ...]) -> Any:
    """Returns a field of the language model's config. Raises StartupError if its value is not supported."""
    if config[name] not in supported:
        choices = ", ".join(map(str, supported))
        raise StartupError(f"config.json has language_config.{name} = {config[name]!r}; supported: {choices}")
    return config[name]
