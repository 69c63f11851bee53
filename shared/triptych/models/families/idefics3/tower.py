"""SigLIP over a tile's patches; then squares of neighbouring patches are joined and projected."""

from torch import Tensor

from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.picture_layers import Siglip, apply, patches_of
from triptych.models.towers.tile_stack import TileStack


class Idefics3Tower:
    def __init__(self, root: WeightLoader, family: Family, max_rows: int) -> None:
        vision = root.child("model.vision_model")
        self._kernels, self._siglip = root.kernels, (siglip := Siglip(vision))
        self._merge = root.checkpoint.config_section("", {"scale_factor": 2})["scale_factor"]
        self.tile_shape: tuple[int, ...] = (3, siglip.edge, siglip.edge)
        self.largest_shape = self.tile_shape
        self._positions = siglip.positions(siglip.side, siglip.side)
        final_norm = vision.layer_norm("post_layernorm", siglip.shape.hidden, siglip.epsilon)
        self._stack = TileStack(
            root.kernels, siglip.shape, siglip.layers, final_norm, siglip.side**2, max_rows
        )
        self.max_tiles = self._stack.max_tiles
        outputs = {"model.connector.modality_projection.proj": family.language_model.hidden_size}
        self._projection = root.linear(outputs, siglip.shape.hidden * self._merge**2)

    def encode(self, tiles: Tensor) -> Tensor:
        count, siglip, merge = len(tiles), self._siglip, self._merge
        patches = patches_of(tiles.to(self._kernels.device, self._kernels.dtype), siglip.patch).flatten(0, 2)
        hidden = self._stack.start_from(self._positions, count)
        self._kernels.linear(patches, siglip.embedding, hidden, add=True)
        self._stack.run(count)
        squares = hidden.unflatten(0, (-1, merge, siglip.side // merge, merge)).transpose(1, 2)
        out = apply(self._kernels, squares.reshape(-1, self._projection.in_features), self._projection)
        return out.view(count, -1, out.shape[1])
