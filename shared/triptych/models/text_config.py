"""A language model as plain numbers. The stack is built from it, and memory is planned from it."""

from dataclasses import dataclass, field
from typing import Any

from triptych.core.errors import StartupError
from triptych.core.kv_cache_spec import KVCacheSpec

LLAMA_DEFAULTS = {
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "rms_norm_eps": 1e-6,
    "vocab_size": 32000,
}
"""Nested configs are saved without the fields that equal transformers' defaults."""


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int
    width: int
    shared_width: int
    renormalises: bool
    """The chosen experts' shares add up to 1."""
    scale: float = 1.0
    dense_layers: int = 0
    is_stacked: bool = False
    """One tensor holds a matrix of every expert."""

    def __post_init__(self) -> None:
        if not 0 < self.chosen <= self.count:
            raise ValueError(f"a token cannot choose {self.chosen} of {self.count} experts")


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention. The cache holds one latent and one rotary key for all heads."""

    rank: int
    plain_size: int
    rotary_size: int
    value_size: int


@dataclass(frozen=True)
class TextConfig:
    vocab_size: int
    context_length: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    body: str = "model"
    """Like `head`, a name in the checkpoint."""
    head: str = "lm_head"
    may_tie: bool = False
    epsilon: float = 1e-6
    rope: dict[str, Any] = field(default_factory=dict)
    rope_axes: tuple[int, ...] = ()
    """How many frequencies follow a picture's time, rows and columns."""
    window: int = 0
    cross_length: int = 0
    norms_heads: bool = False
    experts: ExpertsConfig | None = None
    latent: LatentConfig | None = None

    @classmethod
    def like_llama(cls, config: dict[str, Any], **changes: Any) -> "TextConfig":
        if config["hidden_act"] != "silu":
            raise StartupError(f"config.json names the activation {config['hidden_act']!r}; supported: silu")
        if config.get("use_sliding_window") and config.get("sliding_window"):
            raise StartupError("config.json sets use_sliding_window, which is not supported")
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        values = {
            "vocab_size": config["vocab_size"],
            "context_length": config["max_position_embeddings"],
            "layers": config["num_hidden_layers"],
            "hidden": hidden,
            "intermediate": config["intermediate_size"],
            "heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_size": config.get("head_dim") or hidden // heads,
            "may_tie": bool(config.get("tie_word_embeddings")),
            "epsilon": config["rms_norm_eps"],
            "rope": rope_of(config),
        }
        return cls(**values | changes)

    def cache_spec(self, ranks: int = 1, is_fp8: bool = False) -> KVCacheSpec:
        """One rank's."""
        kv_heads, size, latent = max(self.kv_heads // ranks, 1), self.head_size, 0
        if self.latent:
            kv_heads, size, latent = 1, self.latent.rank + self.latent.rotary_size, self.latent.rank
        numbers = self.layers, kv_heads, size, self.cross_length, self.window, latent
        layers, kv_heads, size, cross_length, window, latent = map(int, numbers)
        return KVCacheSpec(layers, kv_heads, size, cross_length, window, latent, is_fp8)

    def require_ranks(self, ranks: int) -> None:
        if self.cross_length and ranks > 1:
            raise StartupError(
                "a model with cross-attention is not divided, so --tensor-parallel-size must be 1"
            )
        if ranks not in (sizes := [size for size in range(1, self.heads + 1) if self._divides(size)]):
            raise StartupError(
                f"--tensor-parallel-size {ranks} does not divide this model's {self.heads} heads, "
                f"{self.kv_heads} KV heads and MLPs; it can be {', '.join(map(str, sizes))}"
            )

    def _divides(self, ranks: int) -> bool:
        widths = [self.experts.width] if self.experts else []
        widths += [self.intermediate] if not self.experts or self.experts.dense_layers else []
        shares_kv = self.latent or self.kv_heads % ranks == 0 or ranks % self.kv_heads == 0
        return bool(shares_kv) and not any(width % ranks for width in (self.heads, *widths))


def rope_of(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 gathers under `rope_parameters` what older configs keep in two fields."""
    rope = {**(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    return rope | {"rope_theta": float(rope.get("rope_theta") or config.get("rope_theta") or 10_000)}
