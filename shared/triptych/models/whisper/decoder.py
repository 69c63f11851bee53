"""Whisper's decoder: learned positions, cross-attention and a tied head."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.kernels.interface import Kernels
from triptych.models.language_model import LanguageModel
from triptych.models.loader import Loader
from triptych.models.stack import Stack
from triptych.models.whisper.layers import load_half


def load(checkpoint: Checkpoint, kernels: Kernels, max_rows: int) -> LanguageModel:
    config, root = checkpoint.config, Loader(checkpoint, kernels, few_rows=True)
    shape, layers, final_norm = load_half(root, "decoder")
    tokens = root.table("model.decoder.embed_tokens", config["vocab_size"], shape.hidden)
    tied = not root.has("proj_out.weight")
    return LanguageModel(
        Stack(kernels, shape, layers, max_rows),
        tokens,
        final_norm,
        head=root.pack(tokens) if tied else root.linear({"proj_out": len(tokens)}, shape.hidden),
        position_table=root.table(
            "model.decoder.embed_positions", config["max_target_positions"], shape.hidden
        ),
        cross_length=config["max_source_positions"],
    )
