"""SigLIP over the patches that are not padding; then learned queries attend to them."""

from torch import Tensor
from torch.nn import functional

from triptych.kernels.interface import Activation
from triptych.models.families.aria import queries_by_patches
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.free_stack import run_freely
from triptych.models.towers.picture_layers import Siglip, apply, patches_of

_EPSILON = 1e-5


class AriaTower:
    """A tile's fourth channel is 1 where it has the picture."""

    max_tiles = 1

    def __init__(self, root: WeightLoader, family: Family, max_rows: int) -> None:
        self._kernels, self._siglip = root.kernels, Siglip(root.child("vision_tower"))
        self._counts = queries_by_patches(root.checkpoint)
        edge = round(min(self._counts) ** 0.5) * self._siglip.patch
        self.tile_shape: tuple[int, ...] = (4, edge, edge)
        self.largest_shape: tuple[int, ...] = (4, *[round(max(self._counts) ** 0.5) * self._siglip.patch] * 2)

        projector, hidden, width = (
            root.child("multi_modal_projector"),
            self._siglip.shape.hidden,
            family.language_model.hidden_size,
        )
        attention = projector.child("cross_attn")
        self._queries = projector.parameter("query", max(self._counts.values()), hidden)
        weights = attention.tensor("multihead_attn.in_proj_weight", 3 * hidden, hidden).chunk(3)
        biases = attention.tensor("multihead_attn.in_proj_bias", 3 * hidden).chunk(3)
        norms = (
            attention.layer_norm(name, hidden, _EPSILON) for name in ("layer_norm", *["layer_norm_kv"] * 2)
        )
        self._paths = [
            (norm, attention.linear({f"{name}_proj": hidden}, hidden), attention.pack([weight], bias))
            for name, norm, weight, bias in zip("qkv", norms, weights, biases, strict=True)
        ]
        self._ending = (
            attention.linear({"multihead_attn.out_proj": hidden}, hidden),
            attention.linear({"linear": hidden}, hidden),
            projector.layer_norm("layer_norm", hidden, _EPSILON),
            projector.linear({"feed_forward.linear_in": width}, hidden, Activation.GELU_TANH),
            projector.linear({"feed_forward.linear_out": width}, width),
        )

    def encode(self, tiles: Tensor) -> Tensor:
        kernels, siglip = self._kernels, self._siglip
        patches, seen = (
            patches_of(tiles[0, :3].to(kernels.device, kernels.dtype), siglip.patch),
            patches_of(tiles[0, 3:], siglip.patch).any(dim=2),
        )
        rows, columns = max(int(seen[:, 0].sum()), 1), max(int(seen[0].sum()), 1)
        hidden = apply(kernels, patches[:rows, :columns].flatten(0, 1), siglip.embedding)
        hidden += siglip.positions(rows, columns)
        run_freely(kernels, siglip.shape, siglip.layers, hidden)
        inputs = self._queries[: self._counts[seen.numel()]], hidden, hidden
        queries, keys, values = (
            apply(kernels, each, *path).unflatten(1, (siglip.shape.heads, -1)).transpose(0, 1)[None]
            for each, path in zip(inputs, self._paths, strict=True)
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values)[0]
        return apply(kernels, attended.transpose(0, 1).flatten(1), *self._ending)[None]
