"""A language model built from its spec: token embeddings, a transformer and a head."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from triptych.kernels.interface import LayerKVCache, Linear
from triptych.models.family import Family
from triptych.models.kv_cache_layout import KVCacheLayout
from triptych.models.layers.cross_attention import CrossAttention
from triptych.models.layers.forward_batch import ForwardBatch
from triptych.models.layers.kv_cache import cache_locations
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.rotary import MRotaryEmbedding, position_table
from triptych.models.layers.transformer import Transformer, TransformerLayer
from triptych.models.specs import AttentionSpec, LanguageModelSpec


class LanguageModel:
    """One tensor-parallel rank's part of a language model. Only the first has the embeddings and the head."""

    classifier: Linear | None = None
    """A reranker's head, if it has one of its own."""
    is_pooled = False
    """Whether the model embeds or reranks, so that no request needs a position for an output token."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        """Loads the weights, and makes buffers for steps of up to `max_tokens`."""
        self.spec = family.language_model
        self.kernels = loader.kernels
        self.vocab_size = int(self.spec.vocab_size)
        self.hidden_size = int(self.spec.hidden_size)
        self.kv_cache_layout = family.kv_cache_layout(loader.tp_group.size)
        self.is_pooled = family.pooler is not None
        self.has_head = loader.tp_group.is_first_rank

        layers = _load_layers(loader, self.spec, self.kv_cache_layout)
        self.transformer = Transformer(self.kernels, layers, max_tokens)
        self.rope_tables: list[Tensor] = []
        self.mrope: MRotaryEmbedding | None = None
        self._make_rope_tables(max_tokens, loader.reader.is_dry_run)
        if self.has_head:
            self._load_embeddings_and_head(loader.for_head)
        if self.has_head and self.spec.classifier_name:
            self.classifier = loader.unquantized.linear({self.spec.classifier_name: 1}, self.spec.hidden_size)

        self._cross_attentions = [
            layer.cross_attention for layer in self.transformer.layers if layer.cross_attention
        ]
        self._cross_kv = self.kernels.allocate_activations(self.spec.num_encoder_tokens, 2 * self.hidden_size)

    def embed_tokens(self, token_ids: Tensor, positions: Tensor, out: Tensor) -> None:
        """Writes the [num_tokens, hidden_size] input embeddings of the tokens to `out`."""
        if self._token_embeddings is None:
            self.kernels.embedding(token_ids, self._lm_head, out)
        else:
            out.copy_(self._token_embeddings.index_select(0, token_ids))
        if self.spec.embedding_scale != 1:
            out.mul_(self.spec.embedding_scale)
        if self._position_embeddings is not None:
            out.add_(self._position_embeddings.index_select(0, positions))

    def merge_media_embeddings(
        self, inputs_embeds: Tensor, token_indices: Tensor, embeddings: Tensor
    ) -> None:
        """Puts [num_embeds, media_width] embeddings at these indices of a step's token embeddings.

        A family whose towers return several feature sets overrides this.
        """
        inputs_embeds[token_indices] = embeddings

    def extra_inputs(self, num_tokens: int) -> list[Tensor]:
        """The buffers besides the input embeddings that the first rank fills for a step, and all ranks read.

        A family whose layers take further inputs for each token adds its own.
        """
        return [self.mrope.step_table[:num_tokens]] if self.mrope else []

    def forward(self, hidden_states: Tensor, batch: ForwardBatch) -> None:
        """Passes [num_tokens, hidden_size] input embeddings through the layers, in place.

        The pass is captured, so a family that overrides this must compute only through the kernels.
        """
        self.transformer.forward(hidden_states, batch)

    def apply_final_norm(self, hidden_states: Tensor, out: Tensor) -> None:
        """Normalizes the last layer's [num_tokens, hidden_size] output into `out`."""
        self.kernels.norm(hidden_states, self._final_norm, out)

    def compute_logits(self, hidden_states: Tensor, logits: Tensor) -> None:
        """Writes [num_tokens, vocab_size] logits from the last layer's output, which it overwrites."""
        self.apply_final_norm(hidden_states, hidden_states)
        self.kernels.linear(hidden_states, self._lm_head, logits)
        if self.spec.logit_soft_cap:
            self.kernels.soft_cap(logits, float(self.spec.logit_soft_cap), logits)

    def write_cross_attention_cache(
        self, encoder_output: Tensor, slot_mappings: Mapping[int, Tensor], kv_caches: Sequence[LayerKVCache]
    ) -> None:
        """Caches one request's cross-attention keys and values. `slot_mappings` is by cache group."""
        for attention in self._cross_attentions:
            slot_mapping = slot_mappings[attention.cache.group]
            kv_cache = kv_caches[attention.cache.layer]
            attention.write_kv_cache(encoder_output, slot_mapping, kv_cache, self._cross_kv)

    def alignment_keys(self, encoder_output: Tensor) -> Tensor:
        """Returns the alignment heads' keys on the CPU, as [num_heads, num_encoder_tokens, head_dim]."""
        keys = []
        for attention in self._cross_attentions:
            if attention.alignment_heads:
                self.kernels.linear(encoder_output, attention.kv_proj, self._cross_kv)
                keys.append(self._select_alignment_heads(attention, self._cross_kv))
        return torch.cat(keys)

    def alignment_queries(self, tokens: slice) -> Tensor:
        """Returns the alignment heads' queries for a slice of the last batch: [heads, tokens, head_dim]."""
        queries = []
        for attention in self._cross_attentions:
            if attention.alignment_heads:
                all_queries = attention.queries(self.transformer.workspace, tokens.stop)
                queries.append(self._select_alignment_heads(attention, all_queries[tokens]))
        return torch.cat(queries)

    def _select_alignment_heads(self, attention: CrossAttention, states: Tensor) -> Tensor:
        heads: Tensor = states.unflatten(1, (-1, self.kv_cache_layout.main_spec.head_size))
        return heads[:, attention.alignment_heads].transpose(0, 1).float().cpu()

    def _make_rope_tables(self, max_tokens: int, is_dry_run: bool) -> None:
        num_positions = 1 if is_dry_run else self.spec.max_position_embeddings
        for rope in self.spec.ropes:
            if rope.mrope_section:
                table = torch.zeros(max_tokens, rope.rotary_dim)
            else:
                table = position_table(rope, num_positions)
            self.rope_tables.append(table.to(self.kernels.device, self.kernels.dtype))
            if rope.mrope_section:
                self.mrope = MRotaryEmbedding(rope, self.rope_tables[-1])

    def _load_embeddings_and_head(self, loader: WeightLoader) -> None:
        spec = self.spec
        body = loader.child(spec.prefix)
        self._position_embeddings = None
        if spec.position_embedding_name:
            self._position_embeddings = body.embedding(
                spec.position_embedding_name, spec.max_position_embeddings, spec.hidden_size
            )
        self._final_norm = body.norm(spec.final_norm, spec.hidden_size)
        shape = (spec.vocab_size, spec.hidden_size)
        is_tied = spec.tie_word_embeddings and not loader.has_weight(spec.lm_head_name)
        if is_tied:
            self._lm_head = loader.pack([body.tensor("embed_tokens.weight", *shape)])
        else:
            self._lm_head = loader.linear({spec.lm_head_name: spec.vocab_size}, spec.hidden_size)

        self._token_embeddings: Tensor | None
        if loader.integer_bits:
            # Left in its file, so that only the rows that tokens use take memory.
            self._token_embeddings = body.tensor("embed_tokens.weight", *shape)
        elif is_tied:
            # The head is the only copy of the embeddings, which are a third of Qwen3.5-0.8B's weights.
            self._token_embeddings = None
        else:
            self._token_embeddings = body.embedding("embed_tokens", *shape)


def _load_layers(
    loader: WeightLoader, spec: LanguageModelSpec, layout: KVCacheLayout
) -> list[TransformerLayer]:
    """Loads the layers, and gives each its place in the KV cache and its rotary table."""
    self_caches = cache_locations(layout)
    cross_caches = cache_locations(layout, cross_attention=True)
    ropes = spec.ropes
    layers = []
    for index, layer_spec in enumerate(spec.layers):
        mixer = layer_spec.mixer
        if isinstance(mixer, AttentionSpec) and mixer.kv_source_layer is not None:
            self_caches[index] = self_caches[mixer.kv_source_layer]
        layer = TransformerLayer(
            loader.child(f"{spec.prefix}.layers.{index}"),
            layer_spec,
            spec.hidden_size,
            cache=self_caches[index],
            cross_cache=cross_caches.get(index),
            rope_index=ropes.index(layer_spec.rope) if layer_spec.rope else 0,
        )
        layers.append(layer)
    return layers
