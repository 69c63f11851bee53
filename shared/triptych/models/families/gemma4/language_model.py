"""Gemma 4's language model: the shared layers, each followed by its per-layer input and its scalar."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from triptych.models.families.gemma4.per_layer_embeddings import PerLayerEmbeddings
from triptych.models.families.gemma4.text_config import kv_shared_layers
from triptych.models.family import Family
from triptych.models.layers.forward_batch import ForwardBatch
from triptych.models.layers.language_model import LanguageModel
from triptych.models.layers.loader import WeightLoader


class Gemma4LanguageModel(LanguageModel):
    """A language model in which an image's tokens see later ones only in the sliding-window layers."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        super().__init__(loader, family, max_tokens)
        body = loader.child(self.spec.prefix)
        self._layer_scalars = [
            float(body.tensor(f"layers.{index}.layer_scalar", 1)) for index in range(len(self.spec.layers))
        ]
        self._per_layer = None
        if self.spec.per_layer_input_size:
            self._per_layer = PerLayerEmbeddings(body, self.spec, max_tokens)
        self._num_caching_layers = len(self.spec.layers) - len(kv_shared_layers(self.spec))

    def embed_tokens(self, token_ids: Tensor, positions: Tensor, out: Tensor) -> None:
        super().embed_tokens(token_ids, positions, out)
        if self._per_layer:
            self._per_layer.embed_tokens(token_ids)

    def merge_media_embeddings(
        self, inputs_embeds: Tensor, token_indices: Tensor, embeddings: Tensor
    ) -> None:
        super().merge_media_embeddings(inputs_embeds, token_indices, embeddings)
        if self._per_layer:
            self._per_layer.embed_media(token_indices)

    def extra_inputs(self, num_tokens: int) -> list[Tensor]:
        return [self._per_layer.inputs[:num_tokens]] if self._per_layer else []

    def forward(self, hidden_states: Tensor, batch: ForwardBatch) -> None:
        workspace = self.transformer.workspace
        num_layers = len(self.spec.layers)
        batch = self._with_causal_full_attention(batch)
        if self._per_layer:
            self._per_layer.add_projection(hidden_states, workspace)
        indices = batch.output_indices
        if indices is None or self._num_caching_layers == num_layers:
            self._run_layers(range(num_layers), hidden_states, batch)
            return

        # The last layers write no cache, so only the tokens whose output is read need to pass them.
        self._run_layers(range(self._num_caching_layers), hidden_states, batch)

        def run_last_layers(selected: Tensor) -> None:
            if self._per_layer:
                self._per_layer.keep_tokens(indices, workspace)
            last_layers = range(self._num_caching_layers, num_layers)
            self._run_layers(last_layers, selected, self._select(batch, indices))

        self.transformer.update_selected_tokens(hidden_states, indices, run_last_layers)

    def _run_layers(self, indices: range, hidden_states: Tensor, batch: ForwardBatch) -> None:
        workspace = self.transformer.workspace
        batch = batch.prepared(self.kernels)
        for index in indices:
            self.transformer.layers[index].forward(hidden_states, batch, workspace)
            if self._per_layer:
                self._per_layer.add_to_layer_output(index, hidden_states, workspace)
            self.kernels.scale(hidden_states, self._layer_scalars[index], hidden_states)

    def _with_causal_full_attention(self, batch: ForwardBatch) -> ForwardBatch:
        """Returns the batch without its bidirectional spans in the groups of full attention."""
        if all(metadata.kv_starts is None for metadata in batch.attn_metadata):
            return batch
        # Full attention evicts nothing, so its block tables start at position 0.
        kv_lens = self._recomputed(lambda: batch.positions + 1)
        attn_metadata = [
            metadata if metadata.sliding_window else replace(metadata, kv_lens=kv_lens, kv_starts=None)
            for metadata in batch.attn_metadata
        ]
        return replace(batch, attn_metadata=attn_metadata)

    def _select(self, batch: ForwardBatch, indices: Tensor) -> ForwardBatch:
        """Describes some of a batch's tokens to layers that write no cache."""

        def select(values: Tensor) -> Tensor:
            return self._recomputed(lambda: values[indices])

        attn_metadata = [
            replace(
                metadata,
                seq_indices=select(metadata.seq_indices),
                kv_lens=select(metadata.kv_lens),
                kv_starts=None if metadata.kv_starts is None else select(metadata.kv_starts),
            )
            for metadata in batch.attn_metadata
        ]
        return replace(
            batch, positions=select(batch.positions), slot_mappings=(), attn_metadata=attn_metadata
        )

    def _recomputed(self, compute: Callable[[], Tensor]) -> Tensor:
        """Returns a buffer with the result of `compute`, which each replay of a captured pass calls again."""
        buffer = compute()

        def refill() -> None:
            buffer.copy_(compute())

        self.kernels.call_eagerly(refill)
        return buffer
