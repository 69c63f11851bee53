"""Where Idefics3 keeps its Llama."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.kernels.interface import Kernels
from triptych.models.language_model import LanguageModel
from triptych.models.llama.decoder import load_llama
from triptych.models.loader import Loader


def load(checkpoint: Checkpoint, kernels: Kernels, max_rows: int) -> LanguageModel:
    return load_llama(
        Loader(checkpoint, kernels), "model.text_model", checkpoint.config["text_config"], max_rows
    )
