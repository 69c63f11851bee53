"""BERT's embeddings, its post-norm layers, and its pooling or its classifier."""

from collections.abc import Callable, Generator

import torch
from torch import Tensor

from triptych.kernels.interface import Linear
from triptych.models.families.bert import bert_config, padding_position
from triptych.models.family import Family
from triptych.models.layers.attention import Attention
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.mlp import MLP
from triptych.models.specs import AttentionSpec, LayerSpec, MLPSpec, NormSpec
from triptych.models.towers.packed import PackedTransformer, positions_in_sequences
from triptych.models.towers.text import TextTower
from triptych.models.towers.transformer import apply_layers


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device)
    return (states * weights[:, None]).sum(dim=0) / weights.sum()


_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(dim=0),
    "mean": lambda states: states.mean(dim=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(dim=0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}
"""For each of `PoolerSpec.modes`, the function from one text's [num_tokens, hidden_size] to a vector."""


class BertLayer:
    """A post-norm layer: each of the spec's two norms comes after its sublayer's residual sum."""

    def __init__(self, loader: WeightLoader, spec: LayerSpec, hidden_size: int, cache: CacheLocation) -> None:
        assert isinstance(spec.mixer, AttentionSpec) and isinstance(spec.mlp, MLPSpec)
        self._kernels = loader.kernels
        self._attention = Attention(loader, spec.mixer, hidden_size, cache, rope_index=None)
        self._attention_norm = loader.norm(spec.mixer_norm, hidden_size)
        self._mlp = MLP(loader, spec.mlp, hidden_size)
        self._mlp_norm = loader.norm(spec.mlp_norm, hidden_size)

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> None:
        queries = self.project_qkv(hidden_states, batch, workspace)
        self.forward_from_queries(hidden_states, queries, batch, workspace)

    def project_qkv(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> Tensor:
        return self._attention.project_qkv(hidden_states, batch, workspace)

    def forward_from_queries(
        self, hidden_states: Tensor, queries: Tensor, batch: ForwardBatch, workspace: Workspace
    ) -> None:
        self._attention.attend(queries, batch, workspace, hidden_states, add=True)
        self._kernels.norm(hidden_states, self._attention_norm, hidden_states)
        self._mlp.forward(hidden_states, workspace, hidden_states, add=True)
        self._kernels.norm(hidden_states, self._mlp_norm, hidden_states)


class BertTower(TextTower):
    """Gives each text's pooled hidden states or, for a cross-encoder, each pair's logit."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        super().__init__(family, max_tokens)
        assert family.pooler
        config = bert_config(family.checkpoint)
        hidden_size = config["hidden_size"]
        eps = config["layer_norm_eps"]
        self._kernels = loader.kernels
        self._modes = family.pooler.modes
        self._padding_position = padding_position(family.checkpoint)

        tables = loader.child("embeddings")
        self._words = tables.embedding("word_embeddings", config["vocab_size"], hidden_size)
        self._positions = tables.embedding(
            "position_embeddings", config["max_position_embeddings"], hidden_size
        )
        self._token_types = tables.embedding("token_type_embeddings", config["type_vocab_size"], hidden_size)
        self._embedding_norm = tables.layer_norm("LayerNorm", hidden_size, eps)

        attention = AttentionSpec.multi_head(
            hidden_size,
            config["num_attention_heads"],
            name="attention",
            qkv_names=("self.query", "self.key", "self.value"),
            output_name="output.dense",
        )
        layer = LayerSpec(
            mixer=attention,
            mixer_norm=NormSpec("attention.output.LayerNorm", eps, is_layer_norm=True),
            mlp=MLPSpec(
                config["intermediate_size"], config["hidden_act"], None, "intermediate.dense", "output.dense"
            ),
            mlp_norm=NormSpec("output.LayerNorm", eps, is_layer_norm=True),
        )
        self._transformer = PackedTransformer(
            loader.child("encoder.layer"),
            layer,
            num_layers=config["num_hidden_layers"],
            hidden_size=hidden_size,
            max_tokens=self.max_num_tokens,
            max_num_seqs=self.max_num_seqs,
            load_layer=BertLayer,
        )

        self._classifier: tuple[Linear, Linear] | None = None
        if family.pooler.task == "score":
            is_bert = self._padding_position is None
            dense, output = (
                ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
            )
            head = loader.unquantized
            self._classifier = (
                head.linear({dense: hidden_size}, hidden_size),
                head.linear({output: 1}, hidden_size),
            )

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, seq_lens: list[int]
    ) -> Generator[None, None, Tensor]:
        hidden_states = self._embed(input_ids, token_type_ids, seq_lens)
        yield from self._transformer.forward(hidden_states, seq_lens)
        if self._classifier:
            dense, output = self._classifier
            first_tokens = torch.stack([states[0] for states in hidden_states.split_with_sizes(seq_lens)])
            # Row by row, since torch's tanh rounds the tail of an array differently from the rest.
            pooled = torch.stack([row.tanh() for row in apply_layers(self._kernels, first_tokens, dense)])
            return apply_layers(self._kernels, pooled, output)
        texts = hidden_states.float().split_with_sizes(seq_lens)
        return torch.cat([torch.stack(list(map(_POOLINGS[mode], texts))) for mode in self._modes], dim=1)

    def _embed(self, input_ids: Tensor, token_type_ids: Tensor, seq_lens: list[int]) -> Tensor:
        """Returns the [num_tokens, hidden_size] input of the first layer."""
        if self._padding_position is None:
            positions = torch.from_numpy(positions_in_sequences(seq_lens))
        else:
            is_text = input_ids != self._padding_position
            counts = torch.cat([mask.cumsum(0) for mask in is_text.split_with_sizes(seq_lens)])
            positions = counts * is_text + self._padding_position
        device = self._kernels.device
        hidden_states = self._words.index_select(0, input_ids.to(device)).to(self._kernels.dtype)
        hidden_states += self._token_types.index_select(0, token_type_ids.to(device))
        hidden_states += self._positions.index_select(0, positions.to(device))
        self._kernels.norm(hidden_states, self._embedding_norm, hidden_states)
        return hidden_states
