"""Qwen3-VL's language model, which adds an image's deepstack features after each of its first layers."""

from torch import Tensor

from triptych.models.family import Family
from triptych.models.layers.forward_batch import ForwardBatch
from triptych.models.layers.language_model import LanguageModel
from triptych.models.layers.loader import WeightLoader


class DeepstackLanguageModel(LanguageModel):
    """An image's first feature set replaces its tokens' embeddings, and set i + 1 is added after layer i.

    Every step adds a buffer of features that is zero for text, so one captured pass serves any batch.
    """

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        super().__init__(loader, family, max_tokens)
        width = self.spec.media_width - self.hidden_size
        self._deepstack_features = self.kernels.allocate_activations(max_tokens, width).zero_()

    def embed_tokens(self, token_ids: Tensor, positions: Tensor, out: Tensor) -> None:
        super().embed_tokens(token_ids, positions, out)
        self._deepstack_features[: len(out)].zero_()

    def merge_media_embeddings(
        self, inputs_embeds: Tensor, token_indices: Tensor, embeddings: Tensor
    ) -> None:
        inputs_embeds[token_indices] = embeddings[:, : self.hidden_size]
        self._deepstack_features[token_indices] = embeddings[:, self.hidden_size :]

    def extra_inputs(self, num_tokens: int) -> list[Tensor]:
        return [*super().extra_inputs(num_tokens), self._deepstack_features[:num_tokens]]

    def forward(self, hidden_states: Tensor, batch: ForwardBatch) -> None:
        batch = batch.prepared(self.kernels)
        feature_sets = self._deepstack_features[: len(hidden_states)].split(self.hidden_size, dim=1)
        for index, layer in enumerate(self.transformer.layers):
            layer.forward(hidden_states, batch, self.transformer.workspace)
            if index < len(feature_sets):
                self.kernels.add(hidden_states, feature_sets[index], hidden_states)
