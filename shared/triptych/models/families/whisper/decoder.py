"""Whisper's decoder: learned positions, cross-attention and a tied head."""

from triptych.models.families.whisper.layers import load_half
from triptych.models.family import Family
from triptych.models.layers.language_model import Ends, LanguageModel
from triptych.models.layers.loader import Loader
from triptych.models.layers.stack import Stack
from triptych.models.layers.workspace import Workspace


def load(root: Loader, family: Family, max_rows: int) -> LanguageModel:
    text, (_, layers, final_norm) = family.text, load_half(root, "decoder")
    tokens = root.table("model.decoder.embed_tokens", text.vocab_size, text.hidden)
    is_tied = not root.has("proj_out.weight")
    head = (
        root.exact.pack([tokens])
        if is_tied
        else root.exact.linear({"proj_out": text.vocab_size}, text.hidden)
    )
    positions = root.table("model.decoder.embed_positions", text.context_length, text.hidden)
    stack = Stack(root.kernels, layers, Workspace(max_rows, root.kernels.allocate_activations))
    return LanguageModel(text, stack, Ends(tokens, final_norm, head, positions), family.cache_spec())
