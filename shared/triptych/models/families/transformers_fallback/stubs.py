"""Stand-ins for a model's weights, with which its code can run before any are downloaded.

The meta device would not do: models branch on values, and the probes compare them. So each stub takes next to
no memory or time, and like the layer that it stands for, gives each token a result that depends on it alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from triptych.core.kv_cache_spec import cdiv
from triptych.models.families.transformers_fallback.model import Unsupported
from triptych.models.families.transformers_fallback.modules import linear_shape
from triptych.models.layers.loader import Parallelism


def _pattern(*shape: int) -> Tensor:
    """Returns varied numbers from 0.5 to 1.5, in a tensor whose memory is the sum of its sides."""
    values = torch.rand(sum(shape) + 1, generator=torch.Generator().manual_seed(0)) + 0.5
    return values.as_strided(shape, [1] * len(shape))


class StubSource:
    """The `ModuleSource` of a dry run, in the shapes of one of `tp_size` ranks."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, tp_size: int = 1) -> None:
        self.tp_size = tp_size
        self.widest_activation = 0
        """The most elements that a linear layer or a layer's experts have made for one token."""

    def linear(self, name: str, module: Any, parallel: Parallelism) -> Callable[[Tensor], Tensor]:
        out_features, in_features = linear_shape(module)
        if parallel == "column":
            out_features = self._divide(name, out_features)
        elif parallel == "row":
            in_features = self._divide(name, in_features)

        def forward(x: Tensor) -> Tensor:
            if x.shape[-1] != in_features:
                raise ValueError(f"{name} takes {in_features} features, not {x.shape[-1]}")
            self.widest_activation = max(self.widest_activation, out_features)
            # Bounded, so that no stack of layers overflows.
            squashed = x / (1 + x.abs())
            repeated = torch.cat([squashed] * cdiv(out_features, in_features), dim=-1)
            return repeated[..., :out_features].contiguous()

        return forward

    def experts(self, name: str, module: Any) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        if module.has_bias or module.has_post_expert_norm or not module.is_concatenated:
            # Raised only when they run, since the layer's attention may have a better reason.
            def refuse(*_: Tensor) -> Tensor:
                raise Unsupported("its experts have biases, norms or interleaved gates")

            return refuse
        size = self._divide(name, module.down_proj.shape[1 if module.is_transposed else 2])

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            top_k = top_k_index.shape[1]
            self.widest_activation = max(self.widest_activation, top_k * (size + hidden_states.shape[1]))
            return hidden_states.tanh() * top_k_weights.mean(dim=1, keepdim=True)

        return forward

    def embedding(self, name: str, module: nn.Embedding) -> Callable[[Tensor], Tensor]:
        return _pattern(*module.weight.shape).__getitem__

    def tensor(self, name: str, like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return torch.zeros((), dtype=like.dtype).expand(like.shape)
        return _pattern(*like.shape)

    def _divide(self, name: str, size: int) -> int:
        if size % self.tp_size:
            raise Unsupported(
                f"--tensor-parallel-size {self.tp_size} does not divide the {size} features of {name}"
            )
        return size // self.tp_size


def stub_attention(query: Tensor, value: Tensor) -> Tensor:
    """Returns an attention function's output, in which each token has seen only itself."""
    _, num_heads, num_tokens, _ = query.shape
    if value.shape[2] != num_tokens:
        value = value[:, :, :1].expand(-1, -1, num_tokens, -1)
    return value.repeat_interleave(num_heads // value.shape[1], dim=1).transpose(1, 2).contiguous()
