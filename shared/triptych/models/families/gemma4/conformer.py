"""The conformer layers of Gemma 4's audio tower. Each part adds its output to [num_tokens, hidden_size]."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import Norm
from triptych.models.families.gemma4.clipped import ClippedLinear
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.sinusoids import sinusoids
from triptych.models.towers.transformer import apply_layers

_NORM_EPS = 1e-6
"""The epsilon of every norm outside the convolutions, whatever the config says."""


class _Module:
    """What the parts of a layer have in common: clipped linear layers, and norms that clip their input."""

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        self._kernels = loader.kernels
        self._hidden_size = config["hidden_size"]
        self._is_clipped = bool(config["use_clipped_linears"])
        self._limit = min(float(config["gradient_clipping"]), torch.finfo(loader.kernels.dtype).max)

    def _load_linear(
        self, loader: WeightLoader, name: str, num_outputs: int = 1, num_inputs: int = 1
    ) -> ClippedLinear:
        """Loads a layer whose widths are given in hidden sizes."""
        size = self._hidden_size
        return ClippedLinear(loader, name, num_outputs * size, num_inputs * size, self._is_clipped)

    def _normalize(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        """Returns the norm of the clipped `x`, or adds it to `add_to`."""
        clipped = torch.empty_like(x)
        self._kernels.clamp(x, -self._limit, self._limit, clipped)
        out = clipped if add_to is None else add_to
        self._kernels.norm(clipped, norm, out, add=add_to is not None)
        return out


class ConformerLayer(_Module):
    """Half an MLP, local attention, a convolution, another half of an MLP and a norm."""

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__(loader, config)
        self._parts = (
            _FeedForward(loader.child("feed_forward1"), config),
            _LocalAttention(loader, config),
            _LightConv(loader.child("lconv1d"), config),
            _FeedForward(loader.child("feed_forward2"), config),
        )
        self._norm = loader.rms_norm("norm_out", self._hidden_size, _NORM_EPS)

    def forward(self, hidden_states: Tensor) -> Iterator[None]:
        """Updates the hidden states of one clip in place, and yields after each part."""
        for part in self._parts:
            part.forward(hidden_states)
            yield
        hidden_states.copy_(self._normalize(hidden_states, self._norm))


class _FeedForward(_Module):
    """An MLP with SiLU between two norms, whose output is scaled by `residual_weight`."""

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__(loader, config)
        self._pre_norm = loader.rms_norm("pre_layer_norm", self._hidden_size, _NORM_EPS)
        self._up_proj = self._load_linear(loader, "ffw_layer_1", num_outputs=4)
        self._down_proj = self._load_linear(loader, "ffw_layer_2", num_inputs=4)
        self._post_norm = loader.rms_norm("post_layer_norm", self._hidden_size, _NORM_EPS)
        self._post_norm.weight.mul_(float(config["residual_weight"]))

    def forward(self, hidden_states: Tensor) -> None:
        intermediate = self._up_proj(self._normalize(hidden_states, self._pre_norm))
        self._kernels.sigmoid_gate(intermediate, intermediate, intermediate)
        self._normalize(self._down_proj(intermediate), self._post_norm, add_to=hidden_states)


class _LocalAttention(_Module):
    """Causal attention over a few tokens, with a key for each distance and soft-capped scores.

    transformers computes it in chunks, which leave each token the same window as here.
    """

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__(loader, config)
        hidden_size = self._hidden_size
        head_dim = hidden_size // config["num_attention_heads"]
        self._head_dim = int(head_dim)
        self._window = int(config["attention_context_left"]) - 1
        self._soft_cap = float(config["attention_logit_cap"])
        self._pre_norm = loader.rms_norm("norm_pre_attn", hidden_size, _NORM_EPS)
        self._post_norm = loader.rms_norm("norm_post_attn", hidden_size, _NORM_EPS)

        loader = loader.child("self_attn")
        self._qkv_projs = [self._load_linear(loader, f"{name}_proj") for name in "qkv"]
        self._o_proj = self._load_linear(loader, "post")
        per_dim_scale = loader.tensor("per_dim_scale", head_dim).float()
        query_scale = functional.softplus(per_dim_scale) * self._head_dim**-0.5 / math.log(2)
        self._query_scale = query_scale.to(self._kernels.device)
        self._key_scale = math.log2(1 + math.e)
        self._relative_k_proj = loader.linear({"relative_k_proj": hidden_size}, hidden_size)
        self._distances = sinusoids(self._window, int(hidden_size)).to(
            self._kernels.device, self._kernels.dtype
        )

    def forward(self, hidden_states: Tensor) -> None:
        normed = self._normalize(hidden_states, self._pre_norm)
        queries, keys, values = (self._split_heads(projection(normed)) for projection in self._qkv_projs)
        relative_keys = self._split_heads(apply_layers(self._kernels, self._distances, self._relative_k_proj))
        weights = self._attention_weights(queries * self._query_scale, keys * self._key_scale, relative_keys)
        output = torch.zeros_like(values)
        for distance in range(min(self._window, len(values))):
            output[distance:] += weights[distance:, :, distance, None] * values[: len(values) - distance]
        output = output.flatten(1).to(hidden_states.dtype)
        self._normalize(self._o_proj(output), self._post_norm, add_to=hidden_states)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.float().view(len(x), -1, self._head_dim)

    def _attention_weights(self, queries: Tensor, keys: Tensor, relative_keys: Tensor) -> Tensor:
        """Returns [num_tokens, num_heads, window]: the weight of the token at each distance back."""
        num_tokens, num_heads, _ = queries.shape
        scores = queries.new_zeros(num_tokens, num_heads, self._window)
        # Unlike torch's matmul, these sums have the same bits with any number of threads.
        for distance in range(min(self._window, num_tokens)):
            products = keys[: num_tokens - distance] + relative_keys[distance]
            products *= queries[distance:]
            scores[distance:, :, distance] = products.sum(dim=2)
        self._kernels.soft_cap(scores.flatten(1), self._soft_cap, scores.flatten(1))
        for distance in range(1, self._window):
            scores[:distance, :, distance] = -math.inf
        return scores.softmax(dim=2)


class _LightConv(_Module):
    """A gated linear unit, a causal depthwise convolution, a norm, SiLU and a linear layer."""

    def __init__(self, loader: WeightLoader, config: Mapping[str, Any]) -> None:
        super().__init__(loader, config)
        hidden_size = self._hidden_size
        self._pre_norm = loader.rms_norm("pre_layer_norm", hidden_size, config["rms_norm_eps"])
        self._in_proj = self._load_linear(loader, "linear_start", num_outputs=2)
        weight = loader.parameter("depthwise_conv1d.weight", hidden_size, 1, config["conv_kernel_size"])
        self._weight_by_distance = weight[:, 0].T.flip(0).float().contiguous()
        self._conv_norm = loader.rms_norm("conv_norm", hidden_size, config["rms_norm_eps"])
        self._out_proj = self._load_linear(loader, "linear_end")

    def forward(self, hidden_states: Tensor) -> None:
        kernels = self._kernels
        x, gate = self._in_proj(apply_layers(kernels, hidden_states, self._pre_norm)).chunk(2, dim=1)
        kernels.sigmoid_gate(x, gate, x)
        convolved = x.new_zeros(x.shape, dtype=torch.float32)
        for distance, weight in enumerate(self._weight_by_distance[: len(x)]):
            convolved[distance:] += x[: len(x) - distance] * weight
        normed = self._normalize(convolved.to(x.dtype), self._conv_norm)
        kernels.sigmoid_gate(normed, normed, normed)
        kernels.add(hidden_states, self._out_proj(normed), hidden_states)
