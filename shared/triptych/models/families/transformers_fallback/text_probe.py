"""A dry run of a language model, which finds its attention layers and checks that they can be paged."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from triptych.models.families.transformers_fallback.model import (
    UNMASKED_ATTENTION,
    Model,
    Unsupported,
    attending_with,
    register_attention,
    set_attention,
)
from triptych.models.families.transformers_fallback.modules import is_experts, is_linear, materialize
from triptych.models.families.transformers_fallback.stubs import StubSource, stub_attention
from triptych.models.specs import AttentionSpec

MASKED_ATTENTION = "triptych_probe"
"""The attention implementation whose masks say what pattern they stand for."""
_NUM_TOKENS = 11
_MAX_UNPACKED_ELEMENTS = 1 << 23
"""More than any router has."""
_LAYER_TYPES = ("full_attention", "sliding_attention", "attention")
_REFUSED_OPTIONS = {
    "softcap": "its attention soft-caps the scores",
    "s_aux": "its attention has sinks",
    "position_bias": "its attention adds a bias to the scores",
}
_HARMLESS_OPTIONS = ("position_ids", "cache_position")
"""Tensors that models pass on to their attention function, and that eager attention does not read."""
_BYPASSES_INTERFACE = "none of its layers attends through transformers' attention interface"


def _labelled_mask(**arguments: Any) -> Tensor:
    """Makes a mask whose `sliding_window` is 0 if it is causal, the window if it slides, and else None."""
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask: Any = sdpa_mask(**arguments)
    window = arguments.get("local_size") or 0
    indices = torch.arange(arguments["q_length"])
    is_plain = torch.equal(mask[0, 0], _causal_pattern(indices[:, None], indices, window))
    if is_plain and window and not arguments["use_vmap"]:
        # Chunks look like a window until a sequence is longer than one.
        query = torch.tensor(window)
        keys = torch.arange(window + 1)
        zero = torch.tensor(0)
        try:
            row = arguments["mask_function"](zero, zero, query, keys)
        except IndexError:
            # It looks the tokens up, to let an image's see each other. The check above has covered that.
            row = _causal_pattern(query, keys, window)
        is_plain = torch.equal(row, _causal_pattern(query, keys, window))
    mask.sliding_window = window if is_plain else None
    labelled: Tensor = mask
    return labelled


def _causal_pattern(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


register_attention(MASKED_ATTENTION)
AttentionMaskInterface.register(MASKED_ATTENTION, _labelled_mask)


@dataclass
class AttentionRecorder:
    """A stub attention function that describes each call, and refuses what the kernels do not compute."""

    checks_masks: bool
    layers: list[AttentionSpec] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    """Each call's queries, keys and values, as [num_tokens, width]."""

    def __call__(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        for name, option in options.items():
            if option is not None and name in _REFUSED_OPTIONS:
                raise Unsupported(f"{_REFUSED_OPTIONS[name]}, which the paged kernels do not compute")
            if isinstance(option, Tensor) and name not in _HARMLESS_OPTIONS:
                raise Unsupported(f"its attention takes {name}, which the paged kernels do not")
        window = getattr(mask, "sliding_window", None) if self.checks_masks else 0
        if window is None or (mask is not None and not self.checks_masks):
            raise Unsupported("its attention mask is neither causal nor a sliding window")
        if len(query) != 1 or key.shape[2] != query.shape[2] or value.shape[:3] != key.shape[:3]:
            raise Unsupported("its attention does not have one query, key and value for each token")
        if value.shape[3] > key.shape[3]:
            raise Unsupported("its attention's values are wider than its keys")
        self.layers.append(AttentionSpec(query.shape[1], key.shape[1], key.shape[3], sliding_window=window))
        self.inputs += [each[0].transpose(0, 1).flatten(1) for each in (query, key, value)]
        return stub_attention(query, value)


class _ForbidCounting(TorchFunctionMode):
    """Refuses a model that numbers the tokens itself, since a packed batch's are from several requests."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == _NUM_TOKENS:
            raise Unsupported("it numbers tokens by their place in the batch, and not by their position_ids")
        return result


@dataclass(frozen=True)
class TextFindings:
    """What a dry run shows of one tensor-parallel rank's language model."""

    layers: list[AttentionSpec]
    """One for each call of the attention function, in order."""
    vocab_size: int
    hidden_size: int
    widest_activation: int
    """The most elements that one of its layers makes for a token."""


def check_layer_kinds(config: Any) -> None:
    """Refuses a model whose config names layers that need more than keys and values to continue."""
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := sorted(set(layer_types).difference(_LAYER_TYPES)):
        raise Unsupported(
            f"it has {' and '.join(others)} layers, and only full and sliding attention are paged"
        )


def probe_text(model: Model, context_length: int, tp_size: int = 1) -> TextFindings:
    """Fills a model with stubs and runs it on text. Raises Unsupported if paging would change answers."""
    _check_modules(model)
    source = StubSource(tp_size)
    materialize(model, source, lambda name: not model.is_in_tower(name))
    token_ids = torch.arange(_NUM_TOKENS) + 3
    positions = torch.arange(_NUM_TOKENS)

    set_attention(model.decoder, MASKED_ATTENTION)
    whole = AttentionRecorder(checks_masks=True)
    try:
        with attending_with(whole):
            expected_logits = model.root(input_ids=token_ids[None], use_cache=False).logits[0]
    except (RuntimeError, ValueError, TypeError, KeyError):
        if whole.layers or model.root._supports_attention_backend:
            raise
    if not whole.layers:
        raise Unsupported(_BYPASSES_INTERFACE)

    set_attention(model.decoder, UNMASKED_ATTENTION)
    source.widest_activation = 0
    with _ForbidCounting():
        packed, hidden_states = _run_packed(model, token_ids, positions)
    widest_activation = source.widest_activation
    if hidden_states.shape != model.embed(token_ids).shape:
        raise Unsupported("its hidden states are not as wide as its embeddings")
    logits = model.compute_logits(hidden_states)
    if not _are_close([*packed.inputs, logits], [*whole.inputs, expected_logits]):
        raise Unsupported("its layers need the token ids, and not only their embeddings")

    # A few of the same tokens, out of order and beside one at the end of the context.
    chosen = [7, 2, 9]
    mixed_positions = torch.tensor([*chosen, context_length - 1])
    mixed, mixed_states = _run_packed(model, token_ids[[*chosen, 0]], mixed_positions)
    actual = [each[:-1] for each in (*mixed.inputs, mixed_states)]
    if not _are_close(actual, [each[chosen] for each in (*packed.inputs, hidden_states)]):
        raise Unsupported(
            "a token's result depends on other tokens outside attention, or on the sequence's length"
        )
    return TextFindings(whole.layers, logits.shape[1], hidden_states.shape[1], widest_activation)


def _check_modules(model: Model) -> None:
    """Refuses recurrent layers' convolutions, and weights that would stay unpacked, beyond the plan."""
    for name, module in model.decoder.named_modules():
        if isinstance(module, nn.Conv1d):
            raise Unsupported(
                f"it has a recurrent layer or a convolution over tokens ({name}), whose state is not paged"
            )
        if is_linear(module) or is_experts(module) or isinstance(module, nn.Embedding):
            continue
        if any(parameter.numel() > _MAX_UNPACKED_ELEMENTS for parameter in module.parameters(recurse=False)):
            raise Unsupported(
                f"{name} has large weights, and is no linear layer or experts that can be packed"
            )


def _run_packed(model: Model, token_ids: Tensor, positions: Tensor) -> tuple[AttentionRecorder, Tensor]:
    """Runs the layers as the decoder does, and returns their attention calls and the final hidden states."""
    recorder = AttentionRecorder(checks_masks=False)
    with attending_with(recorder):
        hidden_states = model.decode(
            model.embed(token_ids), positions.expand(3, -1) if model.has_mrope else positions
        )
    return recorder, hidden_states


def _are_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return False
    return all(torch.allclose(a, b, rtol=1e-4, atol=1e-4) for a, b in zip(actual, expected, strict=True))
