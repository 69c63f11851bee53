"""Llama with a sliding window, whose MLPs are told the delay."""

import math

import torch
from torch.nn import functional

from triptych.checkpoints.checkpoint import Checkpoint
from triptych.kernels.interface import Kernels
from triptych.models.language_model import LanguageModel
from triptych.models.llama.decoder import load_llama
from triptych.models.loader import Loader
from triptych.models.voxtral_realtime import delay_steps, text_config

_RANK, _THETA = 32, 10_000


def load(checkpoint: Checkpoint, kernels: Kernels, max_rows: int) -> LanguageModel:
    config, root = text_config(checkpoint), Loader(checkpoint, kernels)
    # transformers has saved it under both names.
    prefix = "language_model.model" if root.has("language_model.model.norm.weight") else "language_model"
    model = load_llama(checkpoint, kernels, max_rows, prefix, config, config["sliding_window"] or 0)
    hidden = model.hidden_size
    frequencies = torch.exp(-math.log(_THETA) * torch.arange(hidden // 2) / (hidden // 2))
    angles = delay_steps(checkpoint.read_json("tekken.json")) * frequencies
    delay = torch.cat([angles.cos(), angles.sin()])
    # The delay is the same for every request, so its scale becomes part of each norm's weight.
    for index, layer in enumerate(model.stack.layers):
        scaling = root.under(f"{prefix}.layers.{index}.ada_rms_norm")
        low = functional.gelu(scaling.tensor("linear1.weight", _RANK, hidden).float() @ delay)
        layer.mlp_norm.weight.mul_(1 + scaling.tensor("linear2.weight", hidden, _RANK).float() @ low)
    return model
