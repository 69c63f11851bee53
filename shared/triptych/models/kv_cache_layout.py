"""Divides a language model's layers into cache groups, whose blocks all come from one pool.

A block is a run of bytes, which each group views as its own layers' keys and values. So the groups' KV heads
may differ in number and size, and the layout only has to fill the blocks about equally. The recurrent layers
form one more group, whose state is spread over as many blocks as it needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from triptych.core.kv_cache_spec import (
    CrossAttentionGroup,
    KVCacheGroup,
    KVCacheSpec,
    RecurrentStateGroup,
    SlidingWindowGroup,
    cdiv,
)
from triptych.core.settings import INTEGER_BITS, Settings
from triptych.models.specs import AttentionSpec, GatedDeltaNetSpec, LanguageModelSpec, LayerSpec, MLASpec

_TYPICAL_REQUEST_TOKENS = 8192
"""The length of the request by which layouts are compared."""
_ACCEPTABLE_WASTE = 0.1
"""The unused share of a request's blocks that is not worth more groups, each of which costs time a step."""


@dataclass(frozen=True)
class KVCacheDtypes:
    """The `KVCacheSpec.dtype` of each kind of attention in a model."""

    self_attention: str = "auto"
    cross_attention: str = "auto"
    tower: str = "auto"
    """That of towers whose tokens attend to whole sequences."""

    @classmethod
    def choose(cls, settings: Settings, quantization: str | None) -> "KVCacheDtypes":
        """Returns the fastest types whose loss is small beside that of the precision that was asked for."""
        dtypes = cls()
        if settings.requested_dtype in ("bfloat16", "float16"):
            dtypes = cls(tower="int16")
        if quantization in INTEGER_BITS and settings.requested_dtype != "float32":
            self_attention = "float16" if settings.requested_dtype == "auto" else "auto"
            dtypes = cls(self_attention, cross_attention="int8", tower="int16")
        if settings.kv_cache_dtype != "auto":
            dtypes = replace(dtypes, self_attention="fp8", cross_attention="fp8")
        return dtypes


_AUTO_DTYPES = KVCacheDtypes()


@dataclass(frozen=True)
class KVCacheLayout:
    """The cache groups of one tensor-parallel rank, and what each group stores in a block."""

    groups: tuple[KVCacheGroup, ...]
    """The groups of attention layers."""
    specs: tuple[KVCacheSpec, ...]
    """One for each group."""
    state_sizes: Mapping[int, int] = field(default_factory=dict)
    """By layer index, the float32 elements that a recurrent layer keeps for a request."""

    @property
    def state_bytes(self) -> int:
        """The size of one request's recurrent state, over all layers."""
        return 4 * sum(self.state_sizes.values())

    def all_groups(self, block_bytes: int) -> tuple[KVCacheGroup, ...]:
        """The groups of attention layers, followed by that of the recurrent layers if there are any."""
        if not self.state_sizes:
            return self.groups
        num_blocks = cdiv(self.state_bytes, block_bytes)
        return (*self.groups, RecurrentStateGroup(tuple(self.state_sizes), num_blocks))

    @property
    def main_spec(self) -> KVCacheSpec:
        """The spec that most groups have, by which a back end chooses its block size."""
        return max(self.specs, key=self.specs.count)

    @property
    def values_per_slot(self) -> int:
        """The number of elements that a block has room for, for each of its tokens."""
        return max(spec.values_per_token for spec in self.specs)

    @property
    def slots_per_token(self) -> int:
        """The number of groups that store each of a request's tokens."""
        return sum(group.holds_decoder_tokens for group in self.groups)


@dataclass(frozen=True)
class _CacheKind:
    """What layers must have in common to share a group."""

    group: KVCacheGroup
    """A group that has no layers yet."""
    spec: KVCacheSpec
    """The spec of one layer."""


_LayersByKind = dict[_CacheKind, list[int]]


def make_kv_cache_layout(
    model: LanguageModelSpec, tp_size: int = 1, dtypes: KVCacheDtypes = _AUTO_DTYPES
) -> KVCacheLayout:
    """Returns the layout with the fewest groups that wastes little memory, or else the least wasteful."""
    layers_by_kind: _LayersByKind = {}
    state_sizes = {}
    for index, layer in enumerate(model.layers):
        if isinstance(layer.mixer, GatedDeltaNetSpec):
            state_sizes[index] = sum(layer.mixer.state_sizes(tp_size))
        for kind in _cache_kinds(layer, tp_size, dtypes):
            layers_by_kind.setdefault(kind, []).append(index)

    layouts = [_fill_blocks(layers_by_kind, width) for width in _slot_widths(layers_by_kind)]
    acceptable = (layout for layout in layouts if _waste(layout) <= _ACCEPTABLE_WASTE)
    layout = next(acceptable, None) or min(layouts, key=_waste)
    return replace(layout, state_sizes=state_sizes)


def _cache_kinds(layer: LayerSpec, tp_size: int, dtypes: KVCacheDtypes) -> list[_CacheKind]:
    """The kinds of keys and values that a layer writes."""
    if isinstance(layer.mixer, GatedDeltaNetSpec):
        return []
    groups: list[KVCacheGroup] = []
    match layer.mixer:
        case AttentionSpec(kv_source_layer=int()):
            pass
        case AttentionSpec(sliding_window=sliding_window) if sliding_window:
            groups.append(SlidingWindowGroup((), int(sliding_window)))
        case _:
            groups.append(KVCacheGroup(()))
    kinds = [_CacheKind(group, _layer_spec(layer.mixer, tp_size, dtypes.self_attention)) for group in groups]
    if layer.cross_attention:
        group = CrossAttentionGroup((), int(layer.cross_attention.num_encoder_tokens))
        kinds.append(_CacheKind(group, _layer_spec(layer.mixer, tp_size, dtypes.cross_attention)))
    return kinds


def _layer_spec(mixer: AttentionSpec | MLASpec, tp_size: int, dtype: str) -> KVCacheSpec:
    """What one rank caches of one layer. Fewer KV heads than ranks are replicated."""
    if isinstance(mixer, MLASpec):
        head_size = int(mixer.kv_lora_rank + mixer.qk_rope_head_dim)
        return KVCacheSpec(1, 1, head_size, latent_size=int(mixer.kv_lora_rank), dtype=dtype)
    num_kv_heads = max(int(mixer.num_kv_heads) // tp_size, 1)
    return KVCacheSpec(1, num_kv_heads, int(mixer.head_dim), dtype=dtype)


def _slot_widths(layers_by_kind: _LayersByKind) -> Sequence[int]:
    """The numbers of elements for a token in a block that are worth trying, the largest first.

    A slot must hold a layer of any kind, and gains nothing from being wider than all the layers of a kind.
    """
    layer_widths = {kind.spec.values_per_token for kind in layers_by_kind}
    kind_widths = [kind.spec.values_per_token * len(layers) for kind, layers in layers_by_kind.items()]
    narrowest = max(layer_widths)
    widest = max(min(kind_widths), narrowest)
    multiples = {width for step in layer_widths for width in range(step, widest + 1, step)}
    return sorted((width for width in multiples if width >= narrowest), reverse=True)


def _fill_blocks(layers_by_kind: _LayersByKind, slot_width: int) -> KVCacheLayout:
    """Splits each kind's layers into groups that store at most `slot_width` elements for a token."""
    groups = []
    specs = []
    for kind, layers in layers_by_kind.items():
        group_size = slot_width // kind.spec.values_per_token
        for part in range(cdiv(len(layers), group_size)):
            members = layers[part * group_size : (part + 1) * group_size]
            groups.append(replace(kind.group, layer_indices=tuple(members)))
            specs.append(replace(kind.spec, num_layers=len(members)))
    return KVCacheLayout(tuple(groups), tuple(specs))


def _waste(layout: KVCacheLayout) -> float:
    """The share of a typical request's blocks that holds nothing."""
    num_slots = [group.max_tokens_held(_TYPICAL_REQUEST_TOKENS, 0) for group in layout.groups]
    used = sum(count * spec.values_per_token for count, spec in zip(num_slots, layout.specs, strict=True))
    return 1 - used / (sum(num_slots) * layout.values_per_slot)
