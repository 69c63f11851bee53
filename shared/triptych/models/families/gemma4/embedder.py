"""The last part of each of Gemma 4's towers, which projects features to the language model's width."""

from torch import Tensor

from triptych.models.layers.loader import WeightLoader
from triptych.models.specs import NormSpec
from triptych.models.towers.transformer import apply_layers


class MultimodalEmbedder:
    """An RMSNorm without weight, and a linear layer. `loader` is that of "embed_vision" or "embed_audio"."""

    def __init__(self, loader: WeightLoader, in_features: int, hidden_size: int, eps: float) -> None:
        self._kernels = loader.kernels
        self._norm = loader.norm(
            NormSpec("embedding_pre_projection_norm", eps, has_weight=False), in_features
        )
        self._projection = loader.unquantized.linear({"embedding_projection": hidden_size}, in_features)

    def __call__(self, features: Tensor) -> Tensor:
        """Returns [num_tokens, hidden_size] embeddings of [num_tokens, in_features] features."""
        return apply_layers(self._kernels, features, self._norm, self._projection)
