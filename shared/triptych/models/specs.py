"""A language model as data: a list of layer specs, from which it is built, cached and sized.

A family turns its config into these specs. They hold sizes and tensor names, and need no torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import cdiv

PER_LAYER_TABLE_NAME = "embed_tokens_per_layer"
"""Gemma 4's table of per-layer embeddings. On a CPU it stays mapped from its file."""


@dataclass(frozen=True)
class NormSpec:
    """An RMSNorm or a LayerNorm."""

    name: str
    """The module's name in the checkpoint, relative to its parent."""
    eps: float
    is_layer_norm: bool = False
    weight_offset: float = 0.0
    """A constant added to the stored weight. Gemma's norms scale by 1 + weight."""
    has_weight: bool = True
    """False for an RMSNorm that has no tensor in the checkpoint."""


@dataclass(frozen=True)
class RopeSpec:
    """A rotary position embedding. Layers with equal specs share one table."""

    rotary_dim: int
    """The number of leading elements of each head that are rotated."""
    parameters: Mapping[str, Any]
    """transformers' `rope_parameters`: `rope_theta`, and `rope_type` with its scaling factors."""
    mrope_section: tuple[int, ...] = ()
    """For M-RoPE, how many frequencies follow the time, height and width positions."""
    mrope_interleaved: bool = False
    """Whether the frequencies follow the three positions in turn, and not in three runs."""


@dataclass(frozen=True)
class AttentionSpec:
    """Multi-head or grouped-query self-attention, full or over a sliding window."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_window: int = 0
    """The number of positions that a token attends to, its own included. 0 is full attention."""
    scale: float | None = None
    """The factor on attention scores. None is `head_dim ** -0.5`."""
    qk_norms: tuple[NormSpec, NormSpec] | None = None
    """The norms of each query head and each key head."""
    v_norm: NormSpec | None = None
    """The norm of each value head."""
    has_keys_as_values: bool = False
    """Whether there is no value projection, and `v_norm` makes the values from the keys as projected."""
    has_output_gate: bool = False
    """Whether each head's query is followed in its projection by a sigmoid gate on the head's output."""
    is_neox_style: bool = True
    """Whether the rotary embedding pairs the halves of its elements. GPT-J's style pairs adjacent ones."""
    kv_source_layer: int | None = None
    """An earlier layer whose keys and values this one reads, having none of its own."""
    name: str = "self_attn"
    qkv_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """The names of the three projections, or of one tensor that fuses them."""
    output_name: str = "o_proj"

    @classmethod
    def multi_head(cls, hidden_size: int, num_heads: int, **fields: Any) -> "AttentionSpec":
        """Describes attention whose heads split the hidden size evenly, each with its own KV head."""
        if hidden_size % num_heads:
            raise ValueError(f"{num_heads} heads do not divide a width of {hidden_size}")
        return cls(num_heads, num_heads, hidden_size // num_heads, **fields)


@dataclass(frozen=True)
class MLASpec:
    """DeepSeek's multi-head latent attention, which caches one latent and one rotary key for all heads."""

    num_heads: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    score_factor: float = 1.0
    """A factor on attention scores besides the usual one, which YaRN sets."""
    name: str = "self_attn"


@dataclass(frozen=True)
class GatedDeltaNetSpec:
    """A gated delta net: a short causal convolution, then linear attention with a matrix of state a head."""

    num_key_heads: int
    num_value_heads: int
    """Adjacent value heads share a query head and a key head."""
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int
    norm_eps: float
    name: str = "linear_attn"

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"{self.num_key_heads} key heads do not divide {self.num_value_heads} value heads "
                "of linear attention"
            )

    @property
    def conv_dim(self) -> int:
        """The number of the convolution's channels: the queries, keys and values of all heads."""
        return 2 * self.num_key_heads * self.key_head_dim + self.num_value_heads * self.value_head_dim

    def state_sizes(self, tp_size: int) -> tuple[int, int]:
        """The float32 elements that one rank keeps for a request: the convolution's tail, and the matrices.

        Each is rounded up to whole cache lines, so that the next one starts at the edge of a line.
        """
        tail_size = (self.conv_kernel_size - 1) * self.conv_dim // tp_size
        matrices_size = self.num_value_heads // tp_size * self.key_head_dim * self.value_head_dim
        return cdiv(int(tail_size), 16) * 16, cdiv(int(matrices_size), 16) * 16


@dataclass(frozen=True)
class CrossAttentionSpec:
    """Attention from the decoder's tokens to an encoder's output, with the heads of self-attention."""

    name: str
    norm: NormSpec
    num_encoder_tokens: int
    alignment_heads: tuple[int, ...] = ()
    """The heads whose attention follows the audio in time, which give word timestamps."""


@dataclass(frozen=True)
class MLPSpec:
    """A dense feed-forward network."""

    intermediate_size: int
    activation: str = "silu"
    """The activation's name in transformers."""
    gate_name: str | None = "mlp.gate_proj"
    """None for an MLP without a gate. Equal to `up_name` if one tensor stacks the gate on top of that."""
    up_name: str = "mlp.up_proj"
    down_name: str = "mlp.down_proj"

    @classmethod
    def gated(cls, prefix: str, intermediate_size: int, activation: str = "silu") -> "MLPSpec":
        """Describes a gated MLP whose projections have Llama's names under `prefix`."""
        names = [f"{prefix}.{name}_proj" for name in ("gate", "up", "down")]
        return cls(intermediate_size, activation, *names)


@dataclass(frozen=True)
class RouterSpec:
    """How a mixture of experts scores a token's experts, chooses among them and weighs their outputs."""

    name: str
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    has_correction_bias: bool = False
    """Whether `e_score_correction_bias` is added to the scores for choosing. It never changes a weight."""
    num_groups: int = 1
    """The number of equal runs of consecutive experts."""
    topk_groups: int = 1
    """The number of groups that a token may choose from. A group counts by its best expert or, with a
    correction bias, by the sum of its best two."""
    renormalize: bool = False
    """Whether the weights of a token's top-k experts are scaled to add up to 1."""
    routed_scaling_factor: float = 1.0
    """The factor on the weights, after any renormalization."""
    expert_scale_name: str | None = None
    """The tensor with a further factor for each expert, if there is one."""


@dataclass(frozen=True)
class MoESpec:
    """A mixture of gated MLPs. The checkpoint decides whether each is a module, or all are two tensors."""

    num_experts: int
    top_k: int
    intermediate_size: int
    """The width of one routed expert."""
    router: RouterSpec
    shared_experts: MLPSpec | None = None
    """An MLP that every token uses."""
    shared_gate_name: str | None = None
    """A linear layer with one output, whose sigmoid scales the output of `shared_experts`."""
    activation: str = "silu"
    name: str = "mlp.experts"
    fused_names: tuple[str, str] = ("gate_up_proj", "down_proj")
    """The names, under `name`, of the 3-D tensors that hold all the experts, if the checkpoint has them."""

    def __post_init__(self) -> None:
        num_groups = self.router.num_groups
        topk_groups = self.router.topk_groups
        if self.num_experts % num_groups or topk_groups > num_groups:
            raise ValueError(
                f"{self.num_experts} experts cannot form {num_groups} groups to choose {topk_groups} from"
            )
        num_candidates = self.num_experts // num_groups * topk_groups
        if not 0 < self.top_k <= num_candidates:
            raise ValueError(f"a token cannot choose {self.top_k} of {num_candidates} experts")


@dataclass(frozen=True)
class ParallelMoESpec:
    """A dense MLP and a mixture of experts whose normalized outputs are added, as in Gemma 4.

    The layer's `mlp_norm` comes before the MLP alone, and its `post_mlp_norm` after the sum.
    """

    mlp: MLPSpec
    mlp_output_norm: NormSpec
    moe: MoESpec
    moe_input_norm: NormSpec
    moe_output_norm: NormSpec
    router_scale_name: str
    """The weight of the router's own RMSNorm, whose output is also divided by the root of the hidden size."""


FeedForwardSpec = MLPSpec | MoESpec | ParallelMoESpec


@dataclass(frozen=True)
class LayerSpec:
    """One pre-norm transformer layer: a token mixer, optional cross-attention and a feed-forward part."""

    mixer_norm: NormSpec
    mixer: AttentionSpec | MLASpec | GatedDeltaNetSpec
    mlp_norm: NormSpec
    mlp: FeedForwardSpec
    rope: RopeSpec | None = None
    cross_attention: CrossAttentionSpec | None = None
    post_mixer_norm: NormSpec | None = None
    """A norm of the mixer's output, before it is added to the residual."""
    post_mlp_norm: NormSpec | None = None
    """A norm of the feed-forward output, before it is added to the residual."""


@dataclass(frozen=True)
class LanguageModelSpec:
    """A language model: its token embeddings, its layers and its head."""

    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    prefix: str = "model"
    """The checkpoint's name for the module that holds `embed_tokens`, `layers` and the final norm."""
    lm_head_name: str = "lm_head"
    tie_word_embeddings: bool = False
    """Whether the token embeddings serve as the head where the checkpoint has no head."""
    embedding_scale: float = 1.0
    """The factor on token embeddings. Media embeddings are not scaled."""
    logit_soft_cap: float | None = None
    """If set, the head's logits become tanh(logits / cap) * cap."""
    per_layer_input_size: int = 0
    """The width of the input that a token has for each layer, from the table `PER_LAYER_TABLE_NAME`."""
    num_media_feature_sets: int = 1
    """How many vectors of `hidden_size` a tower gives for each token. The family's class splits several."""
    position_embedding_name: str | None = None
    """The table of learned absolute positions, if the model has one."""
    max_bidirectional_tokens: int = 0
    """The length of the longest span whose tokens attend to each other in both directions."""
    required_biases: str = ""
    """A regex for the linear layers that must have a bias in the checkpoint. Any other may have one."""
    supports_cuda_graphs: bool = True
    classifier_name: str | None = None
    """A reranker's linear layer, which makes one logit of the final hidden state."""

    @classmethod
    def without_layers(cls, vocab_size: int, width: int, context_length: int) -> "LanguageModelSpec":
        """Describes a model that runs in the encoder alone, by the sizes of its input and its output."""
        return cls(vocab_size, width, context_length, layers=(), final_norm=NormSpec("", 0))

    def __post_init__(self) -> None:
        if {type(layer.mixer) for layer in self.layers} == {GatedDeltaNetSpec}:
            raise ValueError("every layer is recurrent, but the cache needs at least one with attention")

    @property
    def media_width(self) -> int:
        """The width of the embeddings that the towers return."""
        return int(self.hidden_size) * self.num_media_feature_sets

    @property
    def num_encoder_tokens(self) -> int:
        """The length of the encoder output that the model cross-attends to, or 0."""
        lengths = [layer.cross_attention.num_encoder_tokens for layer in self.layers if layer.cross_attention]
        return int(max(lengths, default=0))

    @property
    def ropes(self) -> list[RopeSpec]:
        """The distinct rotary embeddings, in the order of their first use."""
        distinct: list[RopeSpec] = []
        for layer in self.layers:
            if layer.rope and layer.rope not in distinct:
                distinct.append(layer.rope)
        return distinct

    def check_tp_size(self, tp_size: int) -> None:
        """Raises StartupError, with the sizes that would work, if `tp_size` ranks cannot split the model."""
        if not self.layers:
            return
        if self.num_encoder_tokens and tp_size > 1:
            raise StartupError(
                "a model with cross-attention is not divided, so --tensor-parallel-size must be 1"
            )
        mixers = [layer.mixer for layer in self.layers]
        mixer = next(each for each in mixers if not isinstance(each, GatedDeltaNetSpec))
        valid_sizes = [
            size
            for size in range(1, mixer.num_heads + 1)
            if all(_is_divisible(layer, size) for layer in self.layers)
        ]
        if tp_size not in valid_sizes:
            num_kv_heads = mixer.num_kv_heads if isinstance(mixer, AttentionSpec) else mixer.num_heads
            key_heads = {each.num_key_heads for each in mixers if isinstance(each, GatedDeltaNetSpec)}
            linear_heads = "".join(f", {count} key heads of linear attention" for count in key_heads)
            raise StartupError(
                f"--tensor-parallel-size {tp_size} does not divide this model's {mixer.num_heads} heads, "
                f"{num_kv_heads} KV heads{linear_heads} and MLPs; "
                f"it can be {', '.join(map(str, valid_sizes))}"
            )


def _intermediate_sizes(spec: FeedForwardSpec) -> list[int]:
    """The widths of the MLPs and experts in a feed-forward part."""
    if isinstance(spec, ParallelMoESpec):
        return _intermediate_sizes(spec.mlp) + _intermediate_sizes(spec.moe)
    if isinstance(spec, MoESpec) and spec.shared_experts:
        return [spec.intermediate_size, spec.shared_experts.intermediate_size]
    return [spec.intermediate_size]


def _is_divisible(layer: LayerSpec, tp_size: int) -> bool:
    """Whether `tp_size` ranks can split a layer evenly. Fewer KV heads than ranks are replicated."""
    mixer = layer.mixer
    if any(size % tp_size for size in _intermediate_sizes(layer.mlp)):
        return False
    if isinstance(mixer, GatedDeltaNetSpec):
        return mixer.num_key_heads % tp_size == 0
    if mixer.num_heads % tp_size:
        return False
    if isinstance(mixer, MLASpec):
        return True
    return mixer.num_kv_heads % tp_size == 0 or tp_size % mixer.num_kv_heads == 0
