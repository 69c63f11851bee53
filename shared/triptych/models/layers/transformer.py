"""The transformer layers of language models and towers, built from layer specs."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from triptych.kernels.interface import Kernels, Norm
from triptych.models.layers.attention import Attention
from triptych.models.layers.cross_attention import CrossAttention
from triptych.models.layers.delta_net import GatedDeltaNet
from triptych.models.layers.forward_batch import CacheLocation, ForwardBatch, Workspace
from triptych.models.layers.loader import WeightLoader
from triptych.models.layers.mla import MLAttention
from triptych.models.layers.mlp import MLP
from triptych.models.layers.moe import MoE, ParallelMoE
from triptych.models.specs import GatedDeltaNetSpec, LayerSpec, MLASpec, MoESpec, ParallelMoESpec


class TransformerLayer:
    """One pre-norm layer: a token mixer, optional cross-attention and a feed-forward part."""

    def __init__(
        self,
        loader: WeightLoader,
        spec: LayerSpec,
        hidden_size: int,
        cache: CacheLocation,
        cross_cache: CacheLocation | None = None,
        rope_index: int = 0,
    ) -> None:
        """Loads the layer. `rope_index` picks its table from `ForwardBatch.rope_tables`, if it has RoPE."""
        self._kernels = loader.kernels
        self._tp_group = loader.tp_group

        self.mixer_norm = loader.norm(spec.mixer_norm, hidden_size)
        self.mixer: Attention | MLAttention | GatedDeltaNet
        if isinstance(spec.mixer, GatedDeltaNetSpec):
            self.mixer = GatedDeltaNet(loader, spec.mixer, hidden_size, cache)
        elif isinstance(spec.mixer, MLASpec):
            self.mixer = MLAttention(loader, spec.mixer, hidden_size, cache, rope_index)
        else:
            self.mixer = Attention(loader, spec.mixer, hidden_size, cache, rope_index if spec.rope else None)
        self.post_mixer_norm = (
            loader.norm(spec.post_mixer_norm, hidden_size) if spec.post_mixer_norm else None
        )

        self.cross_attention = None
        if spec.cross_attention and cross_cache:
            self.cross_attention = CrossAttention(loader, spec.cross_attention, hidden_size, cross_cache)

        self.mlp_norm = loader.norm(spec.mlp_norm, hidden_size)
        self.mlp: MLP | MoE | ParallelMoE
        if isinstance(spec.mlp, ParallelMoESpec):
            self.mlp = ParallelMoE(loader, spec.mlp, hidden_size)
        elif isinstance(spec.mlp, MoESpec):
            self.mlp = MoE(loader, spec.mlp, hidden_size)
        else:
            self.mlp = MLP(loader, spec.mlp, hidden_size)
        self.post_mlp_norm = loader.norm(spec.post_mlp_norm, hidden_size) if spec.post_mlp_norm else None

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> None:
        """Updates [num_tokens, hidden_size] hidden states in place, by kernel calls that can be captured."""
        self.mix_tokens(hidden_states, batch, workspace)
        self.feed_forward(hidden_states, workspace)

    def mix_tokens(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> None:
        """Adds the outputs of the mixer and of any cross-attention to the hidden states."""
        normed = self._normalize_for_mixer(hidden_states, workspace)
        mixer = functools.partial(self.mixer.forward, normed, batch, workspace)
        self._add_mixer_outputs(hidden_states, mixer, batch, workspace)

    def feed_forward(self, hidden_states: Tensor, workspace: Workspace) -> None:
        """Adds the output of the feed-forward part, which takes each token alone, to the hidden states."""
        normed = workspace.get("normed", *hidden_states.shape)
        self._kernels.norm(hidden_states, self.mlp_norm, normed)
        if isinstance(self.mlp, ParallelMoE):
            assert self.post_mlp_norm
            output = self.mlp.forward(hidden_states, normed, workspace)
            self._kernels.norm(output, self.post_mlp_norm, hidden_states, add=True)
        else:
            mlp = functools.partial(self.mlp.forward, normed, workspace)
            self._add_to_residual(hidden_states, mlp, self.post_mlp_norm, workspace)

    def project_qkv(self, hidden_states: Tensor, batch: ForwardBatch, workspace: Workspace) -> Tensor:
        """The first half of `forward`: caches keys and values, and returns queries that lie in the workspace.

        With the halves apart, tokens that attend in both directions can be computed a chunk at a time.
        """
        assert isinstance(self.mixer, Attention)
        normed = self._normalize_for_mixer(hidden_states, workspace)
        return self.mixer.project_qkv(normed, batch, workspace)

    def forward_from_queries(
        self, hidden_states: Tensor, queries: Tensor, batch: ForwardBatch, workspace: Workspace
    ) -> None:
        """The second half of `forward`, for tokens whose queries `project_qkv` has returned."""
        assert isinstance(self.mixer, Attention)
        mixer = functools.partial(self.mixer.attend, queries, batch, workspace)
        self._add_mixer_outputs(hidden_states, mixer, batch, workspace)
        self.feed_forward(hidden_states, workspace)

    def _normalize_for_mixer(self, hidden_states: Tensor, workspace: Workspace) -> Tensor:
        normed = workspace.get("normed", *hidden_states.shape)
        self._kernels.norm(hidden_states, self.mixer_norm, normed)
        return normed

    def _add_mixer_outputs(
        self,
        hidden_states: Tensor,
        mixer: Callable[[Tensor, bool], None],
        batch: ForwardBatch,
        workspace: Workspace,
    ) -> None:
        """Adds the outputs of `mixer(out, add)` and of any cross-attention to the hidden states."""
        self._add_to_residual(hidden_states, mixer, self.post_mixer_norm, workspace)

        if self.cross_attention:
            normed = workspace.get("normed", *hidden_states.shape)
            self._kernels.norm(hidden_states, self.cross_attention.norm, normed)
            self.cross_attention.forward(normed, batch, workspace, hidden_states, add=True)

    def _add_to_residual(
        self,
        hidden_states: Tensor,
        sublayer: Callable[[Tensor, bool], None],
        post_norm: Norm | None,
        workspace: Workspace,
    ) -> None:
        """Runs `sublayer(out, add)`, sums its output over the ranks, and adds that to the hidden states."""
        if post_norm:
            output = workspace.get("sublayer_output", *hidden_states.shape)
            sublayer(output, False)
            self._tp_group.launch_all_reduce(self._kernels, output)
            self._kernels.norm(output, post_norm, hidden_states, add=True)
        else:
            # The add is fused into the last GEMM. Only one rank adds, or the sum would repeat the residual.
            sublayer(hidden_states, self._tp_group.is_first_rank)
            self._tp_group.launch_all_reduce(self._kernels, hidden_states)


class Transformer:
    """A stack of layers, with scratch buffers for batches of up to `max_tokens`."""

    def __init__(self, kernels: Kernels, layers: Sequence[TransformerLayer], max_tokens: int) -> None:
        self._kernels = kernels
        self.layers = layers
        self.workspace = Workspace(max_tokens, kernels.allocate_activations)

    def forward(self, hidden_states: Tensor, batch: ForwardBatch) -> None:
        """Passes [num_tokens, hidden_size] hidden states through every layer, in place."""
        batch = batch.prepared(self._kernels)
        *earlier_layers, last_layer = self.layers
        for layer in earlier_layers:
            layer.forward(hidden_states, batch, self.workspace)
        if batch.output_indices is None:
            last_layer.forward(hidden_states, batch, self.workspace)
            return
        # Nothing after the last mixer is cached, so only the tokens whose output is read go on.
        last_layer.mix_tokens(hidden_states, batch, self.workspace)
        feed_forward = functools.partial(last_layer.feed_forward, workspace=self.workspace)
        self.update_selected_tokens(hidden_states, batch.output_indices, feed_forward)

    def update_selected_tokens(
        self, hidden_states: Tensor, indices: Tensor, update: Callable[[Tensor], None]
    ) -> None:
        """Applies `update`, which works in place, to the hidden states of only the tokens at `indices`."""
        if not len(indices):
            return
        selected = self.workspace.get("selected_hidden_states", len(indices), hidden_states.shape[1])
        self._kernels.index_select(hidden_states, indices, selected)
        update(selected)

        def put_back() -> None:
            hidden_states[indices] = selected

        self._kernels.call_eagerly(put_back)
