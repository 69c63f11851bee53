"""What takes the place of the towers in `gemma4_unified`: projections of raw pixels and audio samples."""

from collections.abc import Sequence

import torch

from triptych.models.families.gemma4.audio_config import unified_audio_config
from triptych.models.families.gemma4.embedder import MultimodalEmbedder
from triptych.models.families.gemma4.patches import add_positions, patchify_channels_last, pixel_values_spec
from triptych.models.families.gemma4.vision_config import vision_config
from triptych.models.family import Family
from triptych.models.layers.loader import WeightLoader
from triptych.models.towers.interface import InputSpec, Tower, TowerInputs, TowerPass, split_by_item
from triptych.models.towers.transformer import apply_layers, apply_layers_in_chunks

_LAYER_NORM_EPS = 1e-5


class PatchEmbedder(Tower):
    """Encodes "pixel_values" of [1, 3, height, width]. Each token sees only its own square of pixels."""

    max_num_seqs = 1

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = vision_config(loader.checkpoint)
        width = config["mm_embed_dim"]
        token_size = config["patch_size"] * config["pooling_kernel_size"]
        num_inputs = 3 * token_size**2
        self._kernels = loader.kernels
        self._token_size = int(token_size)
        self.input_specs = {"pixel_values": pixel_values_spec(loader.checkpoint)}

        loader = loader.child("embed_vision").unquantized
        self._patch_layers = (
            loader.layer_norm("patch_ln1", num_inputs, _LAYER_NORM_EPS),
            loader.linear({"patch_dense": width}, num_inputs),
            loader.layer_norm("patch_ln2", width, _LAYER_NORM_EPS),
        )
        self._position_table = loader.table("pos_embedding", config["mm_posemb_size"], 2, width)
        self._position_norm = loader.layer_norm("pos_norm", width, _LAYER_NORM_EPS)
        hidden_size = family.language_model.hidden_size
        self._embedder = MultimodalEmbedder(loader, width, hidden_size, config["rms_norm_eps"])

    def seq_len(self, inputs: TowerInputs) -> int:
        height, width = inputs["pixel_values"].shape[-2:]
        return height * width // self._token_size**2

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        kernels = self._kernels
        [item] = items
        [pixels] = item["pixel_values"]
        patches = patchify_channels_last(pixels.to(kernels.device, kernels.dtype), self._token_size)
        num_rows, num_columns, _ = patches.shape
        features = yield from apply_layers_in_chunks(kernels, patches.flatten(0, 1), *self._patch_layers)
        add_positions(features.view(num_rows, num_columns, -1), *self._position_table.unbind(1))
        yield
        return [self._embedder(apply_layers(kernels, features, self._position_norm))]


class FrameEmbedder(Tower):
    """Encodes "input_features" of [num_frames, frame_size]. Each frame is a sequence of one token."""

    def __init__(self, loader: WeightLoader, family: Family, max_tokens: int) -> None:
        config = unified_audio_config(loader.checkpoint)
        frame_size = config["audio_embed_dim"]
        self._kernels = loader.kernels
        self.input_specs = {"input_features": InputSpec.fixed(int(frame_size))}
        self.max_num_seqs = max_tokens
        self._embedder = MultimodalEmbedder(
            loader.child("embed_audio"), frame_size, family.language_model.hidden_size, config["rms_norm_eps"]
        )

    def seq_len(self, inputs: TowerInputs) -> int:
        return 1

    def encode(self, items: Sequence[TowerInputs]) -> TowerPass:
        frames = torch.cat([item["input_features"] for item in items])
        yield
        embeddings = self._embedder(frames.to(self._kernels.device, self._kernels.dtype))
        return split_by_item(embeddings[:, None], items)
