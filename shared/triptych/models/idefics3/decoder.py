"""Where Idefics3 keeps its Llama."""

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.kernels.interface import Kernels
from triptych.models.language_model import LanguageModel
from triptych.models.llama.decoder import load_llama


def load(checkpoint: Checkpoint, kernels: Kernels, max_rows: int) -> LanguageModel:
    return load_llama(checkpoint, kernels, max_rows, "model.text_model", checkpoint.config["text_config"])
